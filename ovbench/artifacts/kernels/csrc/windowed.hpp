// The loop over a windowed matrix. A step is one byte shuffle and one dot product for each token.
#pragma once

#include "vectors.hpp"

namespace ovbench {
namespace {

template <class Isa, bool kIsSigned>
struct Windowed {
    using Bytes = typename Isa::Bytes;
    using Ints = typename Isa::Ints;
    using Floats = typename Isa::Floats;
    static constexpr size_t kPiece = kGroup, kParts = Isa::kParts;
    static constexpr int kOffset = kIsSigned ? 0 : 128;

    // The blocks are read in turns, a group at a time. The prefetchers then keep more reads in flight.
    template <size_t kTokens, size_t kBlocks, size_t kAhead>
    static void multiply(const Block* first, const Spans&, const Tile& tile, float* out) {
        Floats totals[kBlocks][kTokens][kParts] = {};
        Block blocks[kBlocks];
        std::memcpy(blocks, first, sizeof blocks);
        for (size_t group = 0; group < tile.spans; ++group) {
            _Pragma("GCC unroll 1") for (size_t index = 0; index < kBlocks; ++index) {
                Ints sums[kTokens][kParts];
                add_group<kAhead>(sums, blocks[index], tile.values + group * kTokens * kGroup);
                OVBENCH_EACH(token, kTokens) OVBENCH_EACH(part, kParts) {
                    const float scale = tile.stats[group * kTokens + token].scale;
                    totals[index][token][part] += __builtin_convertvector(sums[token][part], Floats) * scale;
                }
            }
        }
        std::memcpy(out, totals, sizeof totals);
    }

private:
    template <size_t kAhead, size_t kTokens>
    static OVBENCH_INLINE void add_group(Ints (&sums)[kTokens][kParts], Block& block, const int8_t* values) {
        OVBENCH_EACH(part, kParts) {
            const Ints start =
                Isa::from_shorts(block.stream + part * Isa::kLanes * sizeof(int16_t)) * -kOffset;
            OVBENCH_EACH(token, kTokens) sums[token][part] = start;
        }
        const uint8_t *step = block.stream + sizeof(GroupSums), *window = block.windows;
        for (const uint8_t* end = window + *block.counts++; window != end; ++window, step += sizeof(Step)) {
            prefetch<kAhead>(step, 2);
            Bytes positions[kParts], weights[kParts];
            OVBENCH_EACH(part, kParts) {
                positions[part] = positions_of(step, part);
                weights[part] = load<Bytes>(step + offsetof(Step, weights) + part * sizeof(Bytes));
            }
            const int8_t* own = values + *window;
            OVBENCH_EACH(token, kTokens) {
                const Bytes table = Isa::table(own + token * kGroup);
                OVBENCH_EACH(part, kParts) {
                    const Bytes x = Isa::lookup(table, positions[part]);
                    if constexpr (kIsSigned) {
                        sums[token][part] = signed_dot<Isa>(sums[token][part], weights[part], x);
                    } else {
                        sums[token][part] = Isa::dot(sums[token][part], x, weights[part]);
                    }
                }
            }
        }
        block.stream = step;
        block.windows = window;
    }

    static OVBENCH_INLINE Bytes positions_of(const uint8_t* step, size_t part) {
        if constexpr (kParts == 1) {
            return Isa::nibbles_in_halves(step);
        } else {
            constexpr size_t kHalf = kParts / 2;
            return Isa::bits(load<Bytes>(step + part % kHalf * sizeof(Bytes)), part / kHalf * 4, 15);
        }
    }
};

}  // namespace
}  // namespace ovbench
