// A path is the inner loops, compiled for one instruction set.
#pragma once

#include "format.hpp"

namespace ovbench {

constexpr size_t kTile = 4;  // Tokens that share one pass over a block.
// Blocks that a thread reads in turns, a group at a time. The prefetchers then keep more reads in flight.
constexpr size_t kStreams = 2;

// One group of inputs, rounded to int8, for the tokens of a tile.
struct alignas(64) QuantizedGroup {
    int8_t values[kTile][kGroup];
    float scales[kTile];  // Also the padding that a window of any uint8 start may read.
};
static_assert(sizeof(QuantizedGroup) >= kTile * kGroup + kWindow);

struct Block {
    const uint8_t* counts;
    const uint8_t* windows;
    const uint8_t* stream;
    const float* scales;
    const float* biases;
    float* y;       // Gets kRows outputs for each token,
    size_t stride;  // this many floats apart.
};

struct Loops {
    void (*quantize)(const float* x, const float* multipliers, size_t inputs, QuantizedGroup* groups,
                     size_t token);
    // By the number of tokens, less one. It uses up the blocks.
    void (*multiply[kTile])(Block* blocks, size_t streams, const QuantizedGroup* tile, size_t groups);
};

struct Path {
    const char* name;
    Loops narrow;  // For weights up to kLargestNarrowWeight.
    Loops full_range;
};

extern const Path kPlain, kAvx2, kNeon, kNeonDotProduct;

}  // namespace ovbench
