#include "stages.hpp"

#include <cmath>

namespace ovbench {
namespace {

constexpr size_t kTokensAtOnce = 512;  // Bounds the memory inside a feed-forward network.
constexpr size_t kTokensOfATask = 8;

float* room(std::vector<float>& buffer, size_t size) {
    if (buffer.size() < size) buffer.resize(size);
    return buffer.data();
}

template <class Task>
void for_tokens(size_t tokens, const Threads& threads, const Task& task) {
    threads.share(ceil_div(tokens, kTokensOfATask), true, [&](size_t index) {
        for (size_t token = index * kTokensOfATask; token < std::min(tokens, (index + 1) * kTokensOfATask);
             ++token)
            task(token);
    });
}

// The sum has a fixed order, so every machine gets the same bits.
void normalize(const float* x, size_t width, const float* gamma, float epsilon, float* y) {
    constexpr size_t kLanes = 16;
    float sums[kLanes] = {}, sum = 0;
    size_t at = 0;
    for (; at + kLanes <= width; at += kLanes)
        for (size_t lane = 0; lane < kLanes; ++lane) sums[lane] += x[at + lane] * x[at + lane];
    for (; at < width; ++at) sum += x[at] * x[at];
    for (const float part : sums) sum += part;
    const float inverse = 1 / std::sqrt(sum / width + epsilon);
    for (at = 0; at < width; ++at) y[at] = gamma[at] * (x[at] * inverse);
}

void rotate(float* __restrict values, size_t width, const float* cos, const float* sin, size_t head_size) {
    const size_t half = head_size / 2;
    for (float* head = values; head < values + width; head += head_size) {
        for (size_t at = 0; at < half; ++at) {
            const float first = head[at], second = head[half + at];
            head[at] = first * cos[at] - second * sin[at];
            head[half + at] = second * cos[half + at] + first * sin[half + at];
        }
    }
}

// From the token `first` on. `x` is there already.
void run_stage(const IsaKernels& path, const Stage& stage, const float* x, size_t first, size_t tokens,
               float* const* results, Workspace& workspace, const Threads& threads) {
    const size_t width = stage.matrices->index->header.inputs, inner = stage.matrices->index->header.rows;
    if (stage.gamma) {
        float* normed = room(workspace.normed, tokens * width);
        for_tokens(tokens, threads, [&](size_t token) {
            normalize(x + token * width, width, stage.gamma, stage.epsilon, normed + token * width);
        });
        x = normed;
    }
    std::vector<Product>& products = workspace.products;
    if (stage.is_gated) {
        float *gates = room(workspace.inner, 2 * tokens * inner), *ups = gates + tokens * inner;
        products = {{stage.matrices[0], x, tokens, gates}, {stage.matrices[1], x, tokens, ups}};
        multiply(path, products.data(), 2, workspace.scratch, threads);
        const PackedMatrix& down = stage.matrices[2];
        products = {{down, gates, tokens, results[0] + first * down.index->header.rows, ups}};
    } else {
        products.clear();
        for (const PackedMatrix* matrix = stage.matrices; matrix != stage.matrices + stage.count; ++matrix)
            products.push_back({*matrix, x, tokens, *results++ + first * matrix->index->header.rows});
    }
    multiply(path, products.data(), products.size(), workspace.scratch, threads);
}

}  // namespace

void run_stages(const IsaKernels& path, const Run& run, Workspace& workspace, const Threads& threads) {
    for (size_t first = 0; first < run.tokens; first += kTokensAtOnce) {
        const size_t tokens = std::min(run.tokens - first, kTokensAtOnce);
        const float* x = run.x + first * run.stages->matrices->index->header.inputs;
        const Stage* stage = run.stages;
        for (; stage != run.stages + run.count && stage->adds; ++stage) {
            const size_t width = stage->matrices[stage->count - 1].index->header.rows;
            float *added = room(workspace.added, tokens * width), *stream = run.stream + first * width;
            const float* before = stage == run.stages ? run.residual + first * width : stream;
            run_stage(path, *stage, x, 0, tokens, &added, workspace, threads);
            for_tokens(tokens, threads, [&](size_t token) {
                for (size_t at = token * width; at < (token + 1) * width; ++at)
                    stream[at] = before[at] + added[at];
            });
            x = stream;
        }
        if (stage == run.stages + run.count) continue;
        run_stage(path, *stage, x, first, tokens, run.results, workspace, threads);
        const Rotation& rotation = run.rotation;
        for_tokens(rotation.results ? tokens : 0, threads, [&](size_t token) {
            const size_t at = (first + token) % rotation.positions * rotation.head_size;
            for (size_t result = 0; result < stage->count; ++result) {
                const size_t width = stage->matrices[result].index->header.rows;
                if (rotation.results >> result & 1)
                    rotate(run.results[result] + (first + token) * width, width, rotation.cos + at,
                           rotation.sin + at, rotation.head_size);
            }
        });
    }
}

}  // namespace ovbench
