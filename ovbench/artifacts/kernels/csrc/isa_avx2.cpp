// Compiled twice: with AVX-VNNI, and without.
#include <immintrin.h>

#include "table.hpp"

namespace ovbench {
namespace {

struct Isa : Vectors<32> {
#ifdef OVBENCH_DOT_PRODUCT
    static constexpr Dot kDot = Dot::kQuads;
    static Ints dot(Ints sums, Bytes a, Bytes b) {
        return Ints(_mm256_dpbusd_avx_epi32(__m256i(sums), __m256i(a), __m256i(b)));
    }
#else
    static constexpr Dot kDot = Dot::kPairs;
    static Ints dot(Ints sums, Bytes a, Bytes b) { return pinned(sums + widened(pairs(a, b))); }
#endif
    static Shorts pairs(Bytes a, Bytes b) { return Shorts(_mm256_maddubs_epi16(__m256i(a), __m256i(b))); }
    static Ints widened(Shorts pairs) {
        return Ints(_mm256_madd_epi16(__m256i(pairs), _mm256_set1_epi16(1)));
    }
    static Bytes with_sign_of(Bytes a, Bytes b) { return Bytes(_mm256_sign_epi8(__m256i(a), __m256i(b))); }
    static Bytes table(const int8_t* bytes) {
        return Bytes(_mm256_broadcastsi128_si256(load<__m128i>(bytes)));
    }
    static Bytes lookup(Bytes table, Bytes positions) {
        return Bytes(_mm256_shuffle_epi8(__m256i(table), __m256i(positions)));
    }
    static Ints from_bytes(const uint8_t* at) {
        return Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(at))));
    }
    static Ints from_shorts(const uint8_t* at) { return Ints(_mm256_cvtepi16_epi32(load<__m128i>(at))); }
    static Floats from_halves(const uint8_t* at) { return Floats(_mm256_cvtph_ps(load<__m128i>(at))); }
    static Ints times(Ints small, const Token& token) {
        return Ints(_mm256_madd_epi16(__m256i(small), _mm256_set1_epi32(load<int32_t>(&token.sum))));
    }
    static Floats fused(Floats a, Floats b, Floats c) {
        return Floats(_mm256_fmadd_ps(__m256(a), __m256(b), __m256(c)));
    }
};

// For one token, Zen 3 follows four dense streams best by itself.
using WindowedTiles = Tiles<By<1, 2, 384>, By<2, 2, 1024>, By<3, 2>, By<4, 2>>;
using DenseTiles = Tiles<By<1, 4, 0>, By<2, 2, 1024>, By<3, 1>, By<4, 1>, By<6, 1>>;
using TwoOfFourTiles = Tiles<By<1, 2>, By<2, 1>, By<4, 1>, By<8, 1>>;

}  // namespace

#ifdef OVBENCH_DOT_PRODUCT
const IsaKernels kAvxVnni = path<Isa, WindowedTiles, DenseTiles, TwoOfFourTiles>("avx-vnni");
#else
const IsaKernels kAvx2 = path<Isa, WindowedTiles, DenseTiles, TwoOfFourTiles>("avx2");
#endif

}  // namespace ovbench
