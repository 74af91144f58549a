// Stands in for <immintrin.h>, so that any CPU can check the AVX-512 and VNNI paths.
#pragma once

#define SIMDE_ENABLE_NATIVE_ALIASES
#define SIMDE_NO_NATIVE
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>
#include <simde/x86/fma.h>

// SIMDe 0.7 lacks these, which are each two of its 256-bit conversions.
template <class To, class From, class Convert>
To in_halves(From from, Convert convert) {
    To to;
    for (size_t half = 0; half < 2; ++half) {
        simde__m128i part{};
        __builtin_memcpy(&part, reinterpret_cast<char*>(&from) + half * sizeof from / 2, sizeof from / 2);
        const auto converted = convert(part);
        __builtin_memcpy(reinterpret_cast<char*>(&to) + half * sizeof converted, &converted,
                         sizeof converted);
    }
    return to;
}

#undef _mm512_cvtepu8_epi32
#undef _mm512_cvtepi16_epi32
#undef _mm512_cvtph_ps
#define _mm512_cvtepu8_epi32(from) in_halves<simde__m512i>(from, simde_mm256_cvtepu8_epi32)
#define _mm512_cvtepi16_epi32(from) in_halves<simde__m512i>(from, simde_mm256_cvtepi16_epi32)
#define _mm512_cvtph_ps(from) in_halves<simde__m512>(from, simde_mm256_cvtph_ps)
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
#undef _mm512_madd_epi16  // Its alias takes the wrong number of arguments.
#define _mm512_madd_epi16 simde_mm512_madd_epi16

// SIMDe rounds the product first.
template <class Floats>
Floats rounded_once(Floats a, Floats b, Floats c) {
    for (size_t lane = 0; lane < sizeof a / sizeof a[0]; ++lane)
        a[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
    return a;
}

#undef _mm256_fmadd_ps
#undef _mm512_fmadd_ps
#define _mm256_fmadd_ps rounded_once
#define _mm512_fmadd_ps rounded_once
