#include <cstdlib>
#include <stdexcept>
#include <string>

#include "product.hpp"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ovbench {

std::vector<const IsaKernels*> usable_paths() {
    std::vector<const IsaKernels*> paths;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni"))
        paths.push_back(&kAvx512Vnni);
    if (__builtin_cpu_supports("avx2")) paths.push_back(&kAvx2);
#elif defined(__aarch64__)
#ifdef __linux__
    if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) paths.push_back(&kNeonDotProduct);
#endif
    paths.push_back(&kNeon);
#endif
    paths.push_back(&kPlain);
    return paths;
}

const IsaKernels& chosen_path() {
    const char* asked = std::getenv("OVBENCH_SPARSE_PATH");
    std::string names;
    for (const IsaKernels* path : usable_paths()) {
        if (!asked || !*asked || std::string(asked) == path->name) return *path;
        names += std::string(" ") + path->name;
    }
    throw std::runtime_error("OVBENCH_SPARSE_PATH names no path of this CPU. Choose from:" + names + ".");
}

}  // namespace ovbench
