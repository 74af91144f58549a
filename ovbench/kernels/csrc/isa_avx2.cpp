#include <immintrin.h>

#include "loops.hpp"

namespace ovbench {
namespace {

__m256i load(const void* bytes) {
    return _mm256_loadu_si256(static_cast<const __m256i*>(bytes));
}

// vpmaddubsw multiplies unsigned by signed bytes, and adds pairs with saturation. Narrow weights cannot
// saturate it against unsigned activations. Full-range ones become the unsigned side and hand their signs
// to the activations, which costs one more instruction and stays within 2 * 128 * 127.
template <bool kFullRange>
struct Lanes {
    static constexpr size_t kTile = 4, kPrefetchBytes = 1024;
    static constexpr int kOffset = kFullRange ? 0 : 128;

    struct Weights {
        __m256i positions[2], values[2];

        explicit Weights(const Step& step) {
            const __m256i both = load(step.positions), nibble = _mm256_set1_epi8(15);
            positions[0] = _mm256_and_si256(both, nibble);
            positions[1] = _mm256_and_si256(_mm256_srli_epi16(both, 4), nibble);
            values[0] = load(step.weights);
            values[1] = load(step.weights + 32);
        }
    };

    // As __m256i, GCC would copy the sums between registers in every step.
    using Sums = int32_t __attribute__((vector_size(32)));
    Sums sums[2];

    explicit Lanes(const GroupSums& group) {
        for (int half = 0; half < 2; ++half) {
            const __m128i narrow = _mm_loadu_si128(reinterpret_cast<const __m128i*>(group.of_row + 8 * half));
            sums[half] = Sums(_mm256_cvtepi16_epi32(narrow)) * -kOffset;
        }
    }

    void add(const Weights& weights, const int8_t* window) {
        const __m256i table =
            _mm256_broadcastsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i*>(window)));
        for (int half = 0; half < 2; ++half) {
            const __m256i x = _mm256_shuffle_epi8(table, weights.positions[half]), w = weights.values[half];
            const __m256i pairs = kFullRange
                                      ? _mm256_maddubs_epi16(_mm256_abs_epi8(w), _mm256_sign_epi8(x, w))
                                      : _mm256_maddubs_epi16(x, w);
            sums[half] += Sums(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
        }
    }

    void add_scaled_to(float* totals, float scale) const {
        for (int half = 0; half < 2; ++half) {
            const __m256 scaled =
                _mm256_mul_ps(_mm256_cvtepi32_ps(__m256i(sums[half])), _mm256_set1_ps(scale));
            _mm256_store_ps(totals + 8 * half, _mm256_add_ps(_mm256_load_ps(totals + 8 * half), scaled));
        }
    }
};

}  // namespace

const IsaKernels kAvx2{"avx2", loops<Lanes<false>>(), loops<Lanes<true>>()};

}  // namespace ovbench
