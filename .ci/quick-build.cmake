# llama-cpp-python turns this on, though its bindings do not use it.
set(LLAMA_BUILD_COMMON OFF)

# Most of its files begin with these headers, so parsing them once saves a third of the build.
cmake_language(DEFER CALL target_precompile_headers llama PRIVATE
  "${CMAKE_CURRENT_SOURCE_DIR}/src/llama-model.h" <algorithm> <cmath> <map> <set> <sstream>)
