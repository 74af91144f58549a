#pragma once

#include "isa.hpp"
#include "matrix.hpp"
#include "panels.hpp"
#include "threads.hpp"

namespace ovbench {

// Those that this CPU can run, the fastest first.
std::vector<const IsaKernels*> usable_paths();

// The fastest, or the one that OVBENCH_SPARSE_PATH names, checked. Throws std::runtime_error if that cannot
// run.
const IsaKernels& chosen_path();

// Throws std::runtime_error unless every loop of the path gives the plain path's bits.
void require_agreement(const IsaKernels& path);

struct PackedMatrix {
    const PackedIndex* index;
    const uint8_t* packed;
};

// y = (x * multipliers) @ (weights * scales).T + biases
struct Product {
    PackedMatrix matrix;
    const float* x;  // Tokens by inputs.
    size_t tokens;
    float* y;                    // Tokens by rows.
    const float* ups = nullptr;  // With these, x is replaced by silu(x) * ups first.
};

// The tokens of a product, in int8.
struct Quantized {
    const Product* product;
    const Loops* loops;
    size_t most_tokens, tiles, value_bytes, tile_bytes, start;
};

// What products need meanwhile. It only grows, so that after the first pass nothing is allocated.
struct Scratch {
    struct alignas(kLine) Line {
        int8_t bytes[kLine];
    };
    std::vector<Line> lines;
    std::vector<Quantized> inputs;
    std::vector<std::pair<size_t, size_t>> tiles;  // Each input's.
    std::vector<size_t> input_of;                  // For each product.
    std::vector<Work> works;
    std::vector<Panel> panels;
};

// All at once. Those with the same x must have the same multipliers, and none may be without tokens.
void multiply(const IsaKernels& path, const Product* products, size_t count, Scratch& scratch,
              const Threads& threads);

}  // namespace ovbench
