# llama-cpp-python turns this on, though its bindings do not use it.
set(LLAMA_BUILD_COMMON OFF)
