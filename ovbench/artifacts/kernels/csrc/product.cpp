#include "product.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>

namespace ovbench {
namespace {

// Blocks that stay in the second-level cache while all tokens pass over them.
constexpr size_t kPanelBytes = 256 * 1024;
// In a shorter run, the reads that come before the first prefetch lands weigh too much.
constexpr size_t kShortRunBytes = 128 * 1024;
// Less work than this is done before another thread has started.
constexpr size_t kLeastSharedBytes = 48 * 1024;
constexpr size_t kLeastSharedInputs = 32 * 1024;

constexpr size_t kTokensAtOnce = 512;  // Bounds the memory inside a feed-forward network.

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

// The tokens of a product, in int8.
class Quantized {
public:
    Quantized(const Loops& loops, const Layout& layout, size_t tokens)
        : loops_(loops), layout_(layout), tokens_(tokens), most_(loops.tilings[loops.count - 1].tokens) {
        // Two equal tiles are faster than a full one and a small one.
        if (tokens > most_ && tokens < 2 * most_) most_ = tiling_for(ceil_div(tokens, 2)).tokens;
        value_bytes_ = most_ * layout.spans * layout.span + kLine;
        tile_lines_ = ceil_div(value_bytes_ + most_ * layout.spans * sizeof(Token), kLine);
        lines_.reset(new Line[tiles() * tile_lines_]);
    }

    size_t tiles() const { return ceil_div(tokens_, most_); }
    size_t first(size_t index) const { return index * most_; }
    size_t count(size_t index) const { return std::min(most_, tokens_ - first(index)); }
    const Tiling& tiling(size_t index) const { return tiling_for(count(index)); }

    Tile tile(size_t index) const {
        int8_t* values = reinterpret_cast<int8_t*>(lines_.get() + index * tile_lines_);
        return {tiling(index).tokens, layout_.span, layout_.spans, values,
                reinterpret_cast<Token*>(values + value_bytes_)};
    }

private:
    struct alignas(kLine) Line {
        int8_t bytes[kLine];
    };

    const Tiling& tiling_for(size_t tokens) const {
        return *std::find_if(loops_.tilings, loops_.tilings + loops_.count,
                             [&](const Tiling& own) { return own.tokens >= tokens; });
    }

    const Loops& loops_;
    const Layout& layout_;
    size_t tokens_, most_, value_bytes_, tile_lines_;
    std::unique_ptr<Line[]> lines_;
};

size_t bytes_of(FloatType type) {
    return type == FloatType::kF32 ? 4 : 2;
}

Block block_of(const Projection& projection, size_t index) {
    const PackedIndex& packed_index = *projection.packed_index;
    const Layout& layout = packed_index.layout;
    const uint8_t* stream = projection.packed + layout.stream + index * layout.spans * layout.span_bytes;
    if (!is_windowed(packed_index.header.format)) return {stream, nullptr, nullptr};
    const size_t steps = packed_index.steps_before[index];
    return {stream + steps * sizeof(Step), &packed_index.counts[index * layout.spans],
            projection.packed + layout.windows + steps};
}

void store_block(const IsaKernels& path, const Projection& projection, size_t block, const float* totals,
                 FloatType type, size_t first, size_t tokens) {
    const PackedIndex& packed_index = *projection.packed_index;
    const size_t rows = packed_index.header.rows, start = block * kRows, width = bytes_of(type);
    const auto* scales =
        reinterpret_cast<const float*>(projection.packed + packed_index.layout.scales) + start;
    const auto* biases =
        reinterpret_cast<const float*>(projection.packed + packed_index.layout.biases) + start;
    uint8_t* y = static_cast<uint8_t*>(projection.y) + first * rows * width;
    if (packed_index.order.empty() && start + kRows <= rows)
        return path.store(totals, tokens, scales, biases, y + start * width, type, rows);
    alignas(float) uint8_t staged[kMostTokens * kRows * sizeof(float)];
    path.store(totals, tokens, scales, biases, staged, type, kRows);
    for (size_t row = start; row < std::min(rows, start + kRows); ++row) {
        const size_t output = packed_index.order.empty() ? row : packed_index.order[row];
        for (size_t token = 0; token < tokens; ++token) {
            uint8_t *to = y + (token * rows + output) * width,
                    *from = staged + (token * kRows + row - start) * width;
            width == 4 ? std::memcpy(to, from, 4) : std::memcpy(to, from, 2);
        }
    }
}

// The blocks of one call lie far apart, so that each of its streams runs on in the next call.
void multiply_tile(const IsaKernels& path, const Panel& panel, const Quantized& quantized, size_t index,
                   FloatType type) {
    const Projection& projection = *panel.projection;
    const Layout& layout = projection.packed_index->layout;
    const Tiling& tiling = quantized.tiling(index);
    const Tile tile = quantized.tile(index);
    const size_t apart = ceil_div(panel.end_block - panel.first_block, tiling.blocks);
    for (size_t lead = panel.first_block; lead < panel.first_block + apart; ++lead) {
        Block blocks[kMostBlocks];
        for (size_t own = 0; own < tiling.blocks; ++own) {
            const size_t block = lead + own * apart;
            const size_t used = block < panel.end_block ? block : lead;
            blocks[own] = block_of(projection, used);
            for (const size_t section : {layout.scales, layout.biases})
                __builtin_prefetch(projection.packed + section + used * kRows * sizeof(float));
        }
        alignas(kLine) float totals[kMostBlocks * kMostTokens * kRows];
        tiling.multiply(blocks, projection.packed_index->header.spans, tile, totals);
        for (size_t own = 0, block = lead; block < panel.end_block; ++own, block += apart) {
            store_block(path, projection, block, totals + own * tile.tokens * kRows, type,
                        quantized.first(index), quantized.count(index));
        }
    }
}

// Panels shrink towards the end, so that the threads finish together.
std::vector<Panel> cut_panels(const Projection* begin, const Projection* end, size_t together, size_t tiles,
                              size_t threads) {
    size_t left = 0;
    for (auto projection = begin; projection != end; ++projection)
        left += projection->packed_index->layout.size;
    // A single tile reads each weight once, and long runs suit the prefetchers.
    const size_t most_bytes = tiles > 1 ? kPanelBytes : SIZE_MAX;
    const size_t least_bytes = std::min(kShortRunBytes / tiles, left / threads);
    std::vector<Panel> panels;
    for (auto projection = begin; projection != end; ++projection) {
        const Layout& layout = projection->packed_index->layout;
        const size_t block_bytes = layout.size / layout.blocks;
        for (size_t first = 0, last; first < layout.blocks; first = last) {
            const size_t bytes = std::clamp(left / (2 * threads), least_bytes, most_bytes);
            last = std::min(layout.blocks,
                            first + together * std::max<size_t>(1, ceil_div(bytes, together * block_bytes)));
            panels.push_back({projection, first, last});
            left -= (last - first) * block_bytes;
        }
    }
    return panels;
}

// Of one format and span, so that their input is quantized once.
void project_alike(const IsaKernels& path, const Activations& activations, const Projection* begin,
                   const Projection* end, const Threads& threads) {
    const PackedIndex& packed_index = *begin->packed_index;
    const Loops& loops = path.of_format[packed_index.header.format];
    const size_t inputs = packed_index.header.inputs, tokens = activations.tokens;
    const auto* multipliers = reinterpret_cast<const float*>(begin->packed + packed_index.layout.multipliers);
    const Quantized quantized(loops, packed_index.layout, tokens);
    const size_t tiles = quantized.tiles();
    share(tiles, tokens * inputs >= kLeastSharedInputs, threads, [&](size_t index) {
        const Tile tile = quantized.tile(index);
        for (size_t token = 0; token < tile.tokens; ++token) {
            const bool exists = token < quantized.count(index);
            const size_t at = exists * (quantized.first(index) + token) * inputs * bytes_of(activations.type);
            const uint8_t* x = static_cast<const uint8_t*>(activations.x) + at;
            if (exists && activations.ups)
                path.gate(reinterpret_cast<float*>(const_cast<uint8_t*>(x)),
                          activations.ups + at / sizeof(float), inputs);
            quantized.tiling(index).quantize(x, activations.type, exists * inputs, multipliers, tile, token);
        }
    });

    const std::vector<Panel> panels =
        cut_panels(begin, end, quantized.tiling(0).blocks, tiles, threads.count);
    const bool is_worthwhile = packed_index.layout.size * (end - begin) * tokens >= kLeastSharedBytes;
    share(panels.size(), is_worthwhile, threads, [&](size_t panel) {
        for (size_t tile = 0; tile < tiles; ++tile)
            multiply_tile(path, panels[panel], quantized, tile, activations.type);
    });
}

}  // namespace

void project(const IsaKernels& path, const Activations& activations, std::vector<Projection> projections,
             const Threads& threads) {
    for (auto begin = projections.data(), end = begin + projections.size();
         activations.tokens && begin != end;) {
        const PackedIndex& first = *begin->packed_index;
        const auto others = std::partition(begin, end, [&](const Projection& own) {
            return own.packed_index->header.format == first.header.format &&
                   own.packed_index->layout.span == first.layout.span;
        });
        project_alike(path, activations, begin, others, threads);
        begin = others;
    }
}

void feed_forward(const IsaKernels& path, const float* x, size_t tokens, Projection gate, Projection up,
                  Projection down, const Threads& threads) {
    // Fresh memory would cost a page fault for every 4 KB, in every layer.
    thread_local std::vector<float> spare;
    std::vector<float> inner = std::move(spare);
    const Header& first = gate.packed_index->header;
    inner.resize(std::max(inner.size(), 2 * first.rows * std::min(tokens, kTokensAtOnce)));
    for (size_t done = 0, count; done < tokens; done += count) {
        count = std::min(tokens - done, kTokensAtOnce);
        float* ups = inner.data() + count * first.rows;
        gate.y = inner.data(), up.y = ups;
        project(path, {x + done * first.inputs, count, FloatType::kF32}, {gate, up}, threads);
        project(path, {gate.y, count, FloatType::kF32, ups}, {down}, threads);
        down.y = static_cast<float*>(down.y) + count * down.packed_index->header.rows;
    }
    spare = std::move(inner);
}

}  // namespace ovbench
