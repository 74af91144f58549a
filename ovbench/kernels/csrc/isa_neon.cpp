// Compiled twice: with the dot-product extension, and without.
#include <arm_neon.h>

#include "loops.hpp"

namespace ovbench {
namespace {

int32x4_t add_dot_products(int32x4_t sums, int8x16_t x, int8x16_t w) {
#ifdef OVBENCH_DOT_PRODUCT
    return vdotq_s32(sums, x, w);
#else
    // Activations stay within 127, so a pair of products fits 16 bits.
    const int16x8_t pairs = vpaddq_s16(vmull_s8(vget_low_s8(x), vget_low_s8(w)), vmull_high_s8(x, w));
    return vpadalq_s16(sums, pairs);
#endif
}

struct Lanes {
    static constexpr size_t kTile = 4, kPrefetchBytes = 1024;
    static constexpr int kOffset = 0;

    struct Weights {
        uint8x16_t positions[4];
        int8x16_t values[4];

        explicit Weights(const Step& step) {
            for (int part = 0; part < 2; ++part) {
                const uint8x16_t both = vld1q_u8(step.positions + 16 * part);
                positions[part] = vandq_u8(both, vdupq_n_u8(15));
                positions[part + 2] = vshrq_n_u8(both, 4);
            }
            for (int part = 0; part < 4; ++part) values[part] = vld1q_s8(step.weights + 16 * part);
        }
    };

    int32x4_t sums[4] = {};

    explicit Lanes(const GroupSums&) {}

    void add(const Weights& weights, const int8_t* window) {
        const int8x16_t table = vld1q_s8(window);
        for (int part = 0; part < 4; ++part) {
            sums[part] = add_dot_products(sums[part], vqtbl1q_s8(table, weights.positions[part]),
                                          weights.values[part]);
        }
    }

    void add_scaled_to(float* totals, float scale) const {
        for (int part = 0; part < 4; ++part) {
            const float32x4_t scaled = vmulq_n_f32(vcvtq_f32_s32(sums[part]), scale);
            vst1q_f32(totals + 4 * part, vaddq_f32(vld1q_f32(totals + 4 * part), scaled));
        }
    }
};

}  // namespace

#ifdef OVBENCH_DOT_PRODUCT
const IsaKernels kNeonDotProduct{"neon-dotprod", loops<Lanes>(), loops<Lanes>()};
#else
const IsaKernels kNeon{"neon", loops<Lanes>(), loops<Lanes>()};
#endif

}  // namespace ovbench
