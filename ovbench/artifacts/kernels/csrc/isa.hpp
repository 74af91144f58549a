// A path is the inner loops of every format, compiled for one instruction set.
#pragma once

#include "format.hpp"

namespace ovbench {

constexpr size_t kMostTokens = 64, kMostBlocks = 4, kMostTilings = 12;
constexpr size_t kLeastTilesToExpand = 8;

// Of one token in one span.
struct Token {
    float scale;
    int16_t sum;  // Of its int8 values. With `zero`, it is one factor of a 16-bit multiply-add.
    int16_t zero;
};

// The int8 activations of the tokens that share one pass over the weights.
struct Tile {
    size_t tokens, span, spans;
    int8_t* values;  // A format's piece of each token, then the next piece. kLine bytes of padding follow.
    Token* stats;    // Spans by tokens.
};

struct Block {
    const uint8_t* stream;
    const uint8_t* counts;  // This and the next are of a windowed matrix.
    const uint8_t* windows;
};

struct Tiling {
    size_t tokens, blocks;
    // With no `inputs`, it makes a token of zeros.
    void (*quantize)(const float* x, size_t inputs, const float* multipliers, const Tile& tile, size_t token);
    // `totals` gets blocks by tokens by kRows, still without the rows' scales and biases.
    void (*multiply)(const Block* blocks, const Spans& spans, const Tile& tile, float* totals);
    // The same for one block, which lets more cores share a small matrix. Only a single token has it.
    void (*multiply_one)(const Block* blocks, const Spans& spans, const Tile& tile, float* totals);
};

struct Loops {
    size_t count;
    Tiling tilings[kMostTilings];  // By their tokens, the fewest first.
    // Where unpacking weighs, a long prompt unpacks each block once, and its full tiles read that.
    void (*expand)(const Block& block, const Spans& spans, size_t count, uint8_t* expanded) = nullptr;
    decltype(Tiling::multiply) multiply_expanded = nullptr;
};

struct IsaKernels {
    const char* name;
    Loops of_format[kFormats];
    // A block's outputs for each token, `stride` outputs apart.
    void (*store)(const float* totals, size_t tokens, const float* scales, const float* biases, float* y,
                  size_t stride);
    void (*gate)(float* gates, const float* ups, size_t count);
};

extern const IsaKernels kPlain, kAvx2, kAvxVnni, kAvx512, kAvx512Vnni, kNeon, kNeonDotProduct;
const IsaKernels& amx_path();  // Only a CPU with AMX may call it.

}  // namespace ovbench
