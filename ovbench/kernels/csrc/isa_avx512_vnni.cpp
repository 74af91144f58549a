#include <immintrin.h>

#include "loops.hpp"

namespace ovbench {
namespace {

// vpdpbusd multiplies unsigned by signed bytes without saturating, so all weights take the same way.
struct Lanes {
    static constexpr size_t kTile = 16, kPrefetchBytes = 3072;
    static constexpr int kOffset = 128;

    struct Weights {
        __m512i positions, values;

        explicit Weights(const Step& step) : values(_mm512_loadu_si512(step.weights)) {
            const __m512i both =
                _mm512_broadcast_i64x4(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(step.positions)));
            positions = _mm512_and_si512(_mm512_mask_srli_epi32(both, 0xFF00, both, 4), _mm512_set1_epi8(15));
        }
    };

    // As __m512i, GCC would copy the sums between registers in every step.
    using Sums = int32_t __attribute__((vector_size(64)));
    Sums sums;

    explicit Lanes(const GroupSums& group) {
        const __m256i narrow = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(group.of_row));
        sums = Sums(_mm512_cvtepi16_epi32(narrow)) * -kOffset;
    }

    void add(const Weights& weights, const int8_t* window) {
        const __m512i table =
            _mm512_broadcast_i32x4(_mm_loadu_si128(reinterpret_cast<const __m128i*>(window)));
        sums = Sums(_mm512_dpbusd_epi32(__m512i(sums), _mm512_shuffle_epi8(table, weights.positions),
                                        weights.values));
    }

    void add_scaled_to(float* totals, float scale) const {
        const __m512 scaled = _mm512_mul_ps(_mm512_cvtepi32_ps(__m512i(sums)), _mm512_set1_ps(scale));
        _mm512_store_ps(totals, _mm512_add_ps(_mm512_load_ps(totals), scaled));
    }
};

}  // namespace

const IsaKernels kAvx512Vnni{"avx512-vnni", loops<Lanes>(), loops<Lanes>()};

}  // namespace ovbench
