#pragma once

#include <functional>

#include "matrix.hpp"
#include "path.hpp"

namespace ovbench {

// Those that this CPU can run, the fastest first.
std::vector<const Path*> usable_paths();

// The fastest, or the one that OVBENCH_SPARSE_PATH names. Throws std::runtime_error if that cannot run.
const Path& chosen_path();

struct Projection {
    const Directory* directory;
    const uint8_t* packed;
    float* y;  // Tokens by rows.
};

struct Threads {
    size_t count;
    std::function<void(const std::function<void()>&)> run_on_each;
};

// y = (x * multipliers) @ (weights * scales).T + biases, for projections with equal inputs and multipliers.
void project(const Path& path, const float* x, size_t tokens, const std::vector<Projection>& projections,
             const Threads& threads);

}  // namespace ovbench
