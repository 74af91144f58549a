// A path is the inner loops, compiled for one instruction set.
#pragma once

#include "format.hpp"

namespace ovbench {

constexpr size_t kLargestTile = 16;
// Blocks that a thread reads in turns, a group at a time. The prefetchers then keep more reads in flight.
constexpr size_t kStreams = 2;

// One group of inputs for the tokens of a tile: each token's int8 values, and then a line with their scales.
// That line is also the padding that a window of any uint8 start may read.
struct alignas(64) Line {
    int8_t bytes[64];
};
static_assert(kLargestTile * sizeof(float) <= sizeof(Line));

constexpr size_t lines_of_group(size_t tile) {
    return tile * kGroup / sizeof(Line) + 1;
}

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
    size_t tile;  // Tokens that share one pass over a block.
    void (*quantize)(const float* x, const float* multipliers, size_t inputs, Line* tile, size_t token);
    // By the number of tokens, less one. It uses up the blocks.
    void (*multiply[kLargestTile])(Block* blocks, size_t streams, const Line* tile, size_t groups);
};

struct IsaKernels {
    const char* name;
    Loops narrow;  // For weights up to kLargestNarrowWeight.
    Loops full_range;
};

extern const IsaKernels kPlain, kAvx2, kAvx512Vnni, kNeon, kNeonDotProduct;

}  // namespace ovbench
