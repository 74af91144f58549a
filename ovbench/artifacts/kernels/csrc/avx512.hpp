// The `Isa` of the paths with AVX-512.
#pragma once

#include <immintrin.h>

#include "vectors.hpp"

namespace ovbench {
namespace {

struct Isa : Vectors<64> {
#ifdef OVBENCH_DOT_PRODUCT
    static constexpr Dot kDot = Dot::kQuads;
    static Ints dot(Ints sums, Bytes a, Bytes b) {
        return Ints(_mm512_dpbusd_epi32(__m512i(sums), __m512i(a), __m512i(b)));
    }
#else
    static constexpr Dot kDot = Dot::kPairs;
    static Ints dot(Ints sums, Bytes a, Bytes b) { return pinned(sums + widened(pairs(a, b))); }
#endif
    static Shorts pairs(Bytes a, Bytes b) { return Shorts(_mm512_maddubs_epi16(__m512i(a), __m512i(b))); }
    static Ints widened(Shorts pairs) {
        return Ints(_mm512_madd_epi16(__m512i(pairs), _mm512_set1_epi16(1)));
    }
    static Bytes with_sign_of(Bytes a, Bytes b) { return b > 127 ? -a : a; }
    static Bytes table(const int8_t* bytes) { return Bytes(_mm512_broadcast_i32x4(load<__m128i>(bytes))); }
    static Bytes lookup(Bytes table, Bytes positions) {
        return Bytes(_mm512_shuffle_epi8(__m512i(table), __m512i(positions)));
    }
    static Ints from_bytes(const uint8_t* at) { return Ints(_mm512_cvtepu8_epi32(load<__m128i>(at))); }
    static Ints from_shorts(const uint8_t* at) { return Ints(_mm512_cvtepi16_epi32(load<__m256i>(at))); }
    static Floats from_halves(const uint8_t* at) { return Floats(_mm512_cvtph_ps(load<__m256i>(at))); }
    static Ints times(Ints small, const Token& token) {
        return Ints(_mm512_madd_epi16(__m512i(small), _mm512_set1_epi32(load<int32_t>(&token.sum))));
    }
    static Floats fused(Floats a, Floats b, Floats c) {
        return Floats(_mm512_fmadd_ps(__m512(a), __m512(b), __m512(c)));
    }
    // The low nibbles of 32 bytes, and then their high ones.
    static Bytes nibbles_in_halves(const uint8_t* at) {
        return Bytes(Longs(_mm512_broadcast_i64x4(load<__m256i>(at))) >> Longs{0, 0, 0, 0, 4, 4, 4, 4}) & 15;
    }
};

}  // namespace
}  // namespace ovbench
