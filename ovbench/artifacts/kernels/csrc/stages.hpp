// A run of a model's linear layers, with the norms, residuals and rotations between them.
#pragma once

#include "product.hpp"

namespace ovbench {

struct Stage {
    const PackedMatrix* matrices;  // They share their input.
    size_t count;
    bool is_gated;       // Then they are the gate, up and down of a SwiGLU network, which has one result.
    bool adds;           // Its one result is added to the residual stream, which the next stage reads.
    const float* gamma;  // Of an RMS norm of its input, if it has one.
    float epsilon;
};

// Rotary positions, which pair each value with the one half a head away.
struct Rotation {
    const float *cos, *sin;  // Positions by head size. With fewer positions than tokens, they repeat.
    size_t positions, head_size;
    uint64_t results;  // A bit for each of the last stage's that is rotated.
};

struct Run {
    const Stage* stages;  // All but the last add.
    size_t count, tokens;
    const float *x, *residual;  // Of the first stage.
    float* stream;              // After the last stage that adds.
    float* const* results;      // Of a last stage that does not.
    Rotation rotation;
};

struct Workspace {
    Scratch scratch;
    std::vector<Product> products;
    std::vector<float> normed, inner, added;
};

void run_stages(const IsaKernels& path, const Run& run, Workspace& workspace, const Threads& threads);

}  // namespace ovbench
