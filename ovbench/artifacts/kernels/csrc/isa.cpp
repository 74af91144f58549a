#include <cstdlib>
#include <stdexcept>
#include <string>

#include "product.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace ovbench {

std::vector<const IsaKernels*> usable_paths() {
    std::vector<const IsaKernels*> paths;
#if defined(__x86_64__)
    // Every CPU with AVX2 and FMA has F16C too.
    const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw");
    if (has_avx512 && __builtin_cpu_supports("avx512vnni")) paths.push_back(&kAvx512Vnni);
#ifndef OVBENCH_WITHOUT_AVX_VNNI
    unsigned features = 0, other;  // Not every compiler has a name for this one.
    __get_cpuid_count(7, 1, &features, &other, &other, &other);
    if (has_avx2 && features & 16) paths.push_back(&kAvxVnni);
#endif
    if (has_avx512) paths.push_back(&kAvx512);
    if (has_avx2) paths.push_back(&kAvx2);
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
        if (!asked || !*asked || std::string(asked) == path->name) {
            require_agreement(*path);
            return *path;
        }
        names += std::string(" ") + path->name;
    }
    throw std::runtime_error("OVBENCH_SPARSE_PATH names no path of this CPU. Choose from:" + names + ".");
}

}  // namespace ovbench
