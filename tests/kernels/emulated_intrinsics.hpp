// Stands in for <immintrin.h>, so that any CPU can check the AMX, AVX-512 and VNNI paths.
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

// SIMDe has no AMX.
inline thread_local struct {
    uint8_t palette[16];
    uint16_t bytes[16];
    uint8_t rows[16];
} tile_shapes;
inline thread_local int8_t tiles[8][16][64];

inline void multiply_tiles(int sums, int a, int b) {
    for (int token = 0; token < tile_shapes.rows[sums]; ++token) {
        int32_t own[16];
        __builtin_memcpy(own, tiles[sums][token], sizeof own);
        for (int row = 0; row < 16; ++row) {
            for (int input = 0; input < tile_shapes.bytes[a]; ++input)
                own[row] += tiles[a][token][input] * tiles[b][input / 4][4 * row + input % 4];
        }
        __builtin_memcpy(tiles[sums][token], own, sizeof own);
    }
}

#define _tile_loadconfig(from) __builtin_memcpy(&tile_shapes, from, sizeof tile_shapes)
#define _tile_storeconfig(to) __builtin_memcpy(to, &tile_shapes, sizeof tile_shapes)
#define _tile_zero(tile) __builtin_memset(tiles[tile], 0, sizeof tiles[tile])
#define _tile_dpbssd multiply_tiles
#define _tile_loadd(tile, from, stride)                    \
    for (int row = 0; row < tile_shapes.rows[tile]; ++row) \
    __builtin_memcpy(tiles[tile][row], (const char*)(from) + row * stride, tile_shapes.bytes[tile])
#define _tile_stored(tile, to, stride)                     \
    for (int row = 0; row < tile_shapes.rows[tile]; ++row) \
    __builtin_memcpy((char*)(to) + row * stride, tiles[tile][row], tile_shapes.bytes[tile])
