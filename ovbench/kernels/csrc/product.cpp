#include "product.hpp"

#include <algorithm>
#include <atomic>
#include <memory>

namespace ovbench {
namespace {

// Blocks that stay in the second-level cache while all tokens pass over them.
constexpr size_t kPanelBytes = 256 * 1024;
// Less work than this is done before another thread has started.
constexpr size_t kLeastSharedSteps = 512;
constexpr size_t kLeastSharedInputs = 32 * 1024;

struct Panel {
    const Projection* projection;
    size_t first_block, end_block;
};

// Threads take tasks as they get free, so a core that is busy with something else delays nothing.
template <class Task>
void share(size_t tasks, bool worthwhile, const Threads& threads, const Task& task) {
    std::atomic<size_t> next{0};
    const auto work = [&] {
        for (size_t index; (index = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) task(index);
    };
    worthwhile&& tasks > 1 && threads.count > 1 ? threads.run_on_each(work) : work();
}

Block block_of(const Projection& projection, size_t index, float* y, size_t stride) {
    const PackedIndex& packed_index = *projection.packed_index;
    const Layout& layout = packed_index.layout;
    const size_t steps = packed_index.steps_before[index], groups = index * layout.groups;
    return {packed_index.counts.data() + groups,
            projection.packed + layout.windows + steps,
            projection.packed + layout.stream + groups * sizeof(GroupSums) + steps * sizeof(Step),
            reinterpret_cast<const float*>(projection.packed + layout.scales) + index * kRows,
            reinterpret_cast<const float*>(projection.packed + layout.biases) + index * kRows,
            y,
            stride};
}

void multiply_tile(const Loops& loops, const Panel& panel, const Line* tile, size_t first, size_t tokens) {
    const PackedIndex& packed_index = *panel.projection->packed_index;
    const size_t rows = packed_index.header.rows;
    float* y = panel.projection->y + first * rows;
    const auto is_direct = [&](size_t index) {
        return packed_index.order.empty() && (index + 1) * kRows <= rows;
    };
    const size_t apart = ceil_div(panel.end_block - panel.first_block, kStreams);
    for (size_t lead = panel.first_block; lead < panel.first_block + apart; ++lead) {
        Block blocks[kStreams];
        float staged[kStreams][kLargestTile][kRows];
        size_t streams = 0;
        for (size_t index = lead; index < panel.end_block; index += apart, ++streams) {
            blocks[streams] = is_direct(index)
                                  ? block_of(*panel.projection, index, y + index * kRows, rows)
                                  : block_of(*panel.projection, index, &staged[streams][0][0], kRows);
        }
        loops.multiply[tokens - 1](blocks, streams, tile, packed_index.layout.groups);
        for (size_t stream = 0, index = lead; stream < streams; ++stream, index += apart) {
            if (is_direct(index)) continue;
            for (size_t row = index * kRows; row < std::min(rows, (index + 1) * kRows); ++row) {
                const size_t output = packed_index.order.empty() ? row : packed_index.order[row];
                for (size_t token = 0; token < tokens; ++token)
                    y[token * rows + output] = staged[stream][token][row % kRows];
            }
        }
    }
}

// Panels shrink towards the end, so that the threads finish together.
std::vector<Panel> cut_panels(const std::vector<Projection>& projections, size_t most_bytes, size_t threads) {
    size_t left = 0;
    for (const Projection& projection : projections) left += projection.packed_index->layout.size;
    std::vector<Panel> panels;
    for (const Projection& projection : projections) {
        const Layout& layout = projection.packed_index->layout;
        const size_t block_bytes = layout.size / layout.blocks;
        for (size_t first = 0, end; first < layout.blocks; first = end) {
            const size_t bytes = std::min(most_bytes, left / (2 * threads));
            end = std::min(layout.blocks,
                           first + kStreams * std::max<size_t>(1, bytes / kStreams / block_bytes));
            panels.push_back({&projection, first, end});
            left -= (end - first) * block_bytes;
        }
    }
    return panels;
}

}  // namespace

void project(const IsaKernels& path, const float* x, size_t tokens,
             const std::vector<Projection>& projections, const Threads& threads) {
    bool full_range = false;
    size_t steps = 0;
    for (const Projection& projection : projections) {
        full_range |= projection.packed_index->header.full_range != 0;
        steps += projection.packed_index->header.steps;
    }
    const Loops& loops = full_range ? path.full_range : path.narrow;
    const PackedIndex& packed_index = *projections[0].packed_index;
    const size_t inputs = packed_index.header.inputs, groups = packed_index.layout.groups,
                 tiles = ceil_div(tokens, loops.tile), lines = groups * lines_of_group(loops.tile);
    const auto* multipliers =
        reinterpret_cast<const float*>(projections[0].packed + packed_index.layout.multipliers);

    const std::unique_ptr<Line[]> quantized(new Line[tiles * lines]);
    share(tiles, tokens * inputs >= kLeastSharedInputs, threads, [&](size_t tile) {
        for (size_t token = tile * loops.tile; token < std::min(tokens, (tile + 1) * loops.tile); ++token) {
            loops.quantize(x + token * inputs, multipliers, inputs, &quantized[tile * lines],
                           token % loops.tile);
        }
    });

    // A single tile reads each weight once, and long runs suit the prefetchers.
    const std::vector<Panel> panels =
        cut_panels(projections, tiles > 1 ? kPanelBytes : SIZE_MAX, threads.count);
    share(panels.size(), steps * tokens >= kLeastSharedSteps, threads, [&](size_t index) {
        for (size_t tile = 0; tile < tiles; ++tile) {
            const size_t first = tile * loops.tile;
            multiply_tile(loops, panels[index], &quantized[tile * lines], first,
                          std::min(loops.tile, tokens - first));
        }
    });
}

}  // namespace ovbench
