#pragma once

#include <functional>

#include "isa.hpp"
#include "matrix.hpp"

namespace ovbench {

// Those that this CPU can run, the fastest first.
std::vector<const IsaKernels*> usable_paths();

// The fastest, or the one that OVBENCH_SPARSE_PATH names, checked. Throws std::runtime_error if that cannot
// run.
const IsaKernels& chosen_path();

// Throws std::runtime_error unless every loop of the path gives the plain path's bits.
void require_agreement(const IsaKernels& path);

struct Projection {
    const PackedIndex* packed_index;
    const uint8_t* packed;
    void* y;  // Tokens by rows, of the activations' type.
};

struct Activations {
    const void* x;  // Tokens by inputs.
    size_t tokens;
    FloatType type;
    const float* ups = nullptr;  // With these, x is f32, and is replaced by silu(x) * ups first.
};

struct Threads {
    size_t count;
    std::function<void(const std::function<void()>&)> run_on_each;
};

// y = (x * multipliers) @ (weights * scales).T + biases, for projections with equal inputs and multipliers.
void project(const IsaKernels& path, const Activations& activations, std::vector<Projection> projections,
             const Threads& threads);

// A whole SwiGLU network, in f32. Only `down` needs its `y`.
void feed_forward(const IsaKernels& path, const float* x, size_t tokens, Projection gate, Projection up,
                  Projection down, const Threads& threads);

}  // namespace ovbench
