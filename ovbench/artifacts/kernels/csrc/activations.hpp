// From floats to int8 before a product, and back after it. The compiler vectorizes these loops.
#pragma once

#include "vectors.hpp"

namespace ovbench {
namespace {

constexpr float kRounder = 12582912.0f;  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.

template <class To, class From>
OVBENCH_INLINE To bits_as(From from) {
    return load<To>(&from);
}

// kOffset is added to each value: 0, or 128 to make them unsigned.
template <size_t kPiece, int kOffset>
void quantize(const float* x, size_t inputs, const float* multipliers, const Tile& tile, size_t token) {
    const size_t span = tile.span, spans = tile.spans, tokens = tile.tokens;
    int8_t* values = tile.values + token * kPiece;
    for (size_t index = 0, start = 0; index < spans; ++index, start += span) {
        const size_t length = start >= inputs ? 0 : inputs - start < span ? inputs - start : span;
        alignas(kLine) float smoothed[kGroup];
        int32_t largest = 0;  // As bits, NaN is the largest of all, and so reaches the outputs.
        for (size_t input = 0; input < length; ++input) {
            smoothed[input] = x[start + input] * multipliers[start + input];
            const int32_t magnitude = bits_as<int32_t>(smoothed[input]) & INT32_MAX;
            largest = magnitude > largest ? magnitude : largest;
        }
        for (size_t input = length; input < span; ++input) smoothed[input] = 0;
        const float extent = bits_as<float>(largest), inverse = extent > 1e-30f ? 127 / extent : 0;
        uint16_t sum = 0;
        for (size_t piece = 0; piece < span; piece += kPiece, values += tokens * kPiece) {
            for (size_t input = 0; input < kPiece; ++input) {
                const uint16_t rounded = bits_as<uint32_t>(smoothed[piece + input] * inverse + kRounder);
                values[input] = int8_t(rounded + kOffset);
                sum += rounded;
            }
        }
        tile.stats[index * tokens + token] = {extent / 127, int16_t(sum), 0};
    }
}

// SwiGLU, in place. The library's exp is not vectorized, and might differ between machines.
void gate(float* gates, const float* ups, size_t count) {
    constexpr int32_t kLargest = 0x42A00000;  // 80, where the sigmoid has long been flat.
    constexpr float kSeries[] = {1 / 120.0f, 1 / 24.0f, 1 / 6.0f, 0.5f, 1, 1};
    for (size_t at = 0; at < count; ++at) {
        const int32_t bits = bits_as<int32_t>(gates[at]), size = bits & INT32_MAX;
        const float power =
            bits_as<float>((bits & INT32_MIN) | (size < kLargest ? size : kLargest)) * -1.44269504f;
        const float whole = power + kRounder, part = (power - (whole - kRounder)) * 0.69314718f;
        float series = 1 / 720.0f;
        OVBENCH_EACH(term, 6) series = series * part + kSeries[term];
        const float exponential = series * bits_as<float>((bits_as<uint32_t>(whole) + 127) << 23);
        gates[at] = gates[at] / (1 + exponential) * ups[at];
    }
}

void store(const float* totals, size_t tokens, const float* scales, const float* biases, float* y,
           size_t stride) {
    for (size_t token = 0; token < tokens; ++token, totals += kRows) {
        float outputs[kRows];
        for (size_t row = 0; row < kRows; ++row) outputs[row] = totals[row] * scales[row] + biases[row];
        std::memcpy(y + token * stride, outputs, sizeof outputs);
    }
}

}  // namespace
}  // namespace ovbench
