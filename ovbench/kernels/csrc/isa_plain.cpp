#include "loops.hpp"

namespace ovbench {
namespace {

struct Lanes {
    static constexpr size_t kTile = 4, kPrefetchBytes = 1024;
    static constexpr int kOffset = 0;
    using Weights = const Step&;

    int32_t sums[kRows] = {};

    explicit Lanes(const GroupSums&) {}

    void add(const Step& step, const int8_t* window) {
        for (size_t row = 0; row < kRows / 2; ++row) {
            for (size_t slot = row * kKept; slot < (row + 1) * kKept; ++slot) {
                sums[row] += step.weights[slot] * window[step.positions[slot] & 15];
                sums[row + kRows / 2] +=
                    step.weights[slot + sizeof step.positions] * window[step.positions[slot] >> 4];
            }
        }
    }

    void add_scaled_to(float* totals, float scale) const {
        for (size_t row = 0; row < kRows; ++row) totals[row] += float(sums[row]) * scale;
    }
};

}  // namespace

const IsaKernels kPlain{"plain", loops<Lanes>(), loops<Lanes>()};

}  // namespace ovbench
