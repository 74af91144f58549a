#include <cstdlib>
#include <stdexcept>
#include <string>

#include "product.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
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
    const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
#ifndef OVBENCH_OLD_COMPILER
    unsigned tiles = 0, features = 0, other;  // Not every compiler has names for these.
    __get_cpuid_count(7, 0, &other, &other, &other, &tiles);
    __get_cpuid_count(7, 1, &features, &other, &other, &other);
    constexpr int kRequestPermission = 0x1023, kTileData = 18;  // Linux gives AMX only to those that ask.
    if (has_vnni && tiles >> 25 & 1 && !syscall(SYS_arch_prctl, kRequestPermission, kTileData))
        paths.push_back(&amx_path());
#endif
    if (has_vnni) paths.push_back(&kAvx512Vnni);
#ifndef OVBENCH_OLD_COMPILER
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
