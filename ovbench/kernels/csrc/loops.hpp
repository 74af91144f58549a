// The loops that all paths share. Each path compiles them with its own flags, so they have internal
// linkage and call no inline function of the standard library: the linker could keep the wrong copy.
//
// A `Lanes` type holds the integer sums of kRows rows, and has:
//   kTile                   the tokens whose sums it can hold in registers
//   kPrefetchBytes          how far ahead of the weights it reads
//   kOffset                 what it wants added to each activation: 0, or 128 to make them unsigned
//   Lanes(GroupSums)        sums that start by cancelling that offset
//   Lanes::Weights(Step)    a step, unpacked once for all tokens
//   add(Weights, window)    one step for one token
//   add_scaled_to(totals, scale)
#pragma once

#include <cstring>
#include <utility>

#include "isa.hpp"

namespace ovbench {
namespace {

// Hardware prefetchers stop at page ends, and mapped weights lie in small pages.

template <class To, class From>
To bits_as(From from) {
    To to;
    std::memcpy(&to, &from, sizeof to);
    return to;
}

template <size_t kTile>
struct alignas(Line) QuantizedGroup {
    int8_t values[kTile][kGroup];
    float scales[kTile];
};

template <class Lanes>
void quantize(const float* x, const float* multipliers, size_t inputs, Line* tile, size_t token) {
    auto* group = reinterpret_cast<QuantizedGroup<Lanes::kTile>*>(tile);
    static_assert(sizeof *group == lines_of_group(Lanes::kTile) * sizeof(Line));
    // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the lowest byte.
    constexpr float kRounder = 12582912.0f + Lanes::kOffset;
    for (size_t start = 0; start < inputs; start += kGroup, ++group) {
        const size_t length = inputs - start < kGroup ? inputs - start : kGroup;
        float smoothed[kGroup];
        int32_t largest = 0;  // As bits, NaN is the largest of all, and so reaches the outputs.
        for (size_t input = 0; input < length; ++input) {
            smoothed[input] = x[start + input] * multipliers[start + input];
            const int32_t magnitude = bits_as<int32_t>(smoothed[input]) & INT32_MAX;
            largest = magnitude > largest ? magnitude : largest;
        }
        for (size_t input = length; input < kGroup; ++input) smoothed[input] = 0;
        const float extent = bits_as<float>(largest);
        const float inverse = extent > 1e-30f ? 127 / extent : 0;
        int8_t* values = group->values[token];
        for (size_t input = 0; input < kGroup; ++input) {
            values[input] = int8_t(bits_as<int32_t>(smoothed[input] * inverse + kRounder));
        }
        group->scales[token] = extent / 127;
    }
}

template <class Lanes, size_t... kToken>
void multiply(Block* blocks, size_t streams, const Line* lines, size_t groups) {
    const auto* tile = reinterpret_cast<const QuantizedGroup<Lanes::kTile>*>(lines);
    alignas(64) float totals[kStreams][sizeof...(kToken)][kRows] = {};
    for (const auto* group = tile; group != tile + groups; ++group) {
        for (size_t index = 0; index < streams; ++index) {
            Block& block = blocks[index];
            const Lanes start(*reinterpret_cast<const GroupSums*>(block.stream));
            Lanes sums[] = {(void(kToken), start)...};
            const uint8_t* stream = block.stream + sizeof(GroupSums);
            const uint8_t* window = block.windows;
            for (const uint8_t* end = window + *block.counts++; window != end;
                 ++window, stream += sizeof(Step)) {
                const auto ahead = reinterpret_cast<uintptr_t>(stream) + Lanes::kPrefetchBytes;
                __builtin_prefetch(reinterpret_cast<const void*>(ahead));
                __builtin_prefetch(reinterpret_cast<const void*>(ahead + 64));
                typename Lanes::Weights weights(*reinterpret_cast<const Step*>(stream));
                const int8_t* values = reinterpret_cast<const int8_t*>(group) + *window;
                (sums[kToken].add(weights, values + kToken * kGroup), ...);
            }
            block.stream = stream;
            block.windows = window;
            (sums[kToken].add_scaled_to(totals[index][kToken], group->scales[kToken]), ...);
        }
    }
    for (size_t index = 0; index < streams; ++index) {
        const Block& block = blocks[index];
        for (size_t token = 0; token < sizeof...(kToken); ++token) {
            float* total = totals[index][token];
            for (size_t row = 0; row < kRows; ++row)
                total[row] = total[row] * block.scales[row] + block.biases[row];
            std::memcpy(block.y + token * block.stride, total, kRows * sizeof(float));
        }
    }
}

template <class Lanes, size_t... kToken>
constexpr auto multiply_for(std::index_sequence<kToken...>) {
    return multiply<Lanes, kToken...>;
}

template <class Lanes, size_t... kLast>
constexpr Loops loops_for(std::index_sequence<kLast...>) {
    return {Lanes::kTile, quantize<Lanes>, {multiply_for<Lanes>(std::make_index_sequence<kLast + 1>())...}};
}

template <class Lanes>
constexpr Loops loops() {
    return loops_for<Lanes>(std::make_index_sequence<Lanes::kTile>());
}

}  // namespace
}  // namespace ovbench
