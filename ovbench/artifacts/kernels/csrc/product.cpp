#include "product.hpp"

#include <cstring>

namespace ovbench {
namespace {

// Less work than this is done before another thread has started.
constexpr size_t kLeastSharedBytes = 48 * 1024;
constexpr size_t kLeastSharedInputs = 32 * 1024;

const Tiling& tiling_for(const Loops& loops, size_t tokens) {
    return *std::find_if(loops.tilings, loops.tilings + loops.count,
                         [&](const Tiling& own) { return own.tokens >= tokens; });
}

Quantized plan_input(const IsaKernels& path, const Product& product, size_t start) {
    const Layout& layout = product.matrix.index->layout;
    const Loops& loops = path.of_format[product.matrix.index->header.format];
    size_t most = loops.tilings[loops.count - 1].tokens;
    // Two equal tiles are faster than a full one and a small one.
    if (product.tokens > most && product.tokens < 2 * most)
        most = tiling_for(loops, ceil_div(product.tokens, 2)).tokens;
    const size_t value_bytes = most * layout.spans * layout.span + kLine;
    const size_t tile_bytes = ceil_div(value_bytes + most * layout.spans * sizeof(Token), kLine) * kLine;
    return {&product, &loops, most, ceil_div(product.tokens, most), value_bytes, tile_bytes, start};
}

bool can_share_input(const Product& one, const Product& other) {
    const PackedIndex &ours = *one.matrix.index, &theirs = *other.matrix.index;
    const auto is_grouped = [](uint32_t format) { return format == kInt4 || format == kInt5; };
    return one.x == other.x && ours.layout.span == theirs.layout.span &&
           (ours.header.format == theirs.header.format ||
            (is_grouped(ours.header.format) && is_grouped(theirs.header.format)));
}

// One tile of an input.
struct Part {
    size_t first, count;
    Tile tile;

    Part(const Quantized& input, size_t index, Scratch& scratch)
        : first(index * input.most_tokens),
          count(std::min(input.most_tokens, input.product->tokens - first)) {
        const Layout& layout = input.product->matrix.index->layout;
        int8_t* values = scratch.lines.data()->bytes + input.start + index * input.tile_bytes;
        tile = {tiling_for(*input.loops, count).tokens, layout.span, layout.spans, values,
                reinterpret_cast<Token*>(values + input.value_bytes)};
    }
};

void quantize_tile(const IsaKernels& path, const Quantized& input, const Part& part) {
    const Product& product = *input.product;
    const size_t inputs = product.matrix.index->header.inputs;
    const auto* multipliers =
        reinterpret_cast<const float*>(product.matrix.packed + product.matrix.index->layout.multipliers);
    for (size_t token = 0; token < part.tile.tokens; ++token) {
        const bool exists = token < part.count;
        const size_t at = exists * (part.first + token) * inputs;
        if (exists && product.ups) path.gate(const_cast<float*>(product.x) + at, product.ups + at, inputs);
        tiling_for(*input.loops, part.count)
            .quantize(product.x + at, exists * inputs, multipliers, part.tile, token);
    }
}

Block block_of(const PackedMatrix& matrix, size_t block) {
    const PackedIndex& index = *matrix.index;
    const Layout& layout = index.layout;
    const uint8_t* stream = matrix.packed + layout.stream + block * layout.spans * layout.span_bytes;
    if (!is_windowed(index.header.format)) return {stream, nullptr, nullptr};
    const size_t steps = index.steps_before[block];
    return {stream + steps * sizeof(Step), &index.counts[block * layout.spans],
            matrix.packed + layout.windows + steps};
}

void store_block(const IsaKernels& path, const Product& product, size_t block, const float* totals,
                 const Part& part) {
    const PackedIndex& index = *product.matrix.index;
    const size_t rows = index.header.rows, start = block * kRows;
    const auto* scales = reinterpret_cast<const float*>(product.matrix.packed + index.layout.scales) + start;
    const auto* biases = reinterpret_cast<const float*>(product.matrix.packed + index.layout.biases) + start;
    float* y = product.y + part.first * rows;
    if (index.order.empty() && start + kRows <= rows)
        return path.store(totals, part.count, scales, biases, y + start, rows);
    float staged[kMostTokens * kRows];
    path.store(totals, part.count, scales, biases, staged, kRows);
    for (size_t row = start; row < std::min(rows, start + kRows); ++row) {
        const size_t output = index.order.empty() ? row : index.order[row];
        for (size_t token = 0; token < part.count; ++token)
            y[token * rows + output] = staged[token * kRows + row - start];
    }
}

// The blocks of one call lie far apart, so that each of its streams runs on in the next call.
void multiply_tile(const IsaKernels& path, const Product& product, const Panel& panel, const Part& part) {
    const PackedIndex& index = *product.matrix.index;
    const Tiling& tiling = tiling_for(path.of_format[index.header.format], part.count);
    const bool is_narrow = tiling.multiply_one && 2 * (panel.end_block - panel.first_block) <= tiling.blocks;
    const size_t together = is_narrow ? 1 : tiling.blocks;
    const size_t apart = ceil_div(panel.end_block - panel.first_block, together);
    for (size_t lead = panel.first_block; lead < panel.first_block + apart; ++lead) {
        Block blocks[kMostBlocks];
        for (size_t own = 0; own < together; ++own) {
            const size_t block = lead + own * apart;
            const size_t used = block < panel.end_block ? block : lead;
            blocks[own] = block_of(product.matrix, used);
            for (const size_t section : {index.layout.scales, index.layout.biases})
                __builtin_prefetch(product.matrix.packed + section + used * kRows * sizeof(float));
        }
        alignas(kLine) float totals[kMostBlocks * kMostTokens * kRows];
        (is_narrow ? tiling.multiply_one : tiling.multiply)(blocks, index.header.spans, part.tile, totals);
        for (size_t own = 0, block = lead; block < panel.end_block; ++own, block += apart)
            store_block(path, product, block, totals + own * part.tile.tokens * kRows, part);
    }
}

// Returns how many tiles it took, which are the full ones.
size_t multiply_expanded(const IsaKernels& path, const Product& product, const Panel& panel,
                         const Quantized& input, Scratch& scratch) {
    constexpr size_t kBytesAtOnce = 192 * 1024;  // They stay in the second-level cache beside the tokens.
    const PackedIndex& index = *product.matrix.index;
    const Loops& loops = path.of_format[index.header.format];
    const size_t tiles = product.tokens / input.most_tokens;
    if (!loops.expand || tiles < kLeastTilesToExpand) return 0;
    const Layout& layout = index.layout;
    const size_t bytes = layout.spans * kRows * (layout.span + sizeof(float) + 1) / kLine * kLine + kLine;
    const size_t together = std::max<size_t>(1, kBytesAtOnce / bytes);
    thread_local std::vector<uint8_t> kept;
    kept.resize(std::max(kept.size(), together * bytes + kLine));
    uint8_t* const expanded = kept.data() + -reinterpret_cast<uintptr_t>(kept.data()) % kLine;
    for (size_t first = panel.first_block; first < panel.end_block; first += together) {
        const size_t count = std::min(together, panel.end_block - first);
        for (size_t at = 0; at < count; ++at)
            loops.expand(block_of(product.matrix, first + at), index.header.spans, layout.spans,
                         expanded + at * bytes);
        for (size_t tile = 0; tile < tiles; ++tile) {
            const Part part(input, tile, scratch);
            for (size_t at = 0; at < count; ++at) {
                alignas(kLine) float totals[kMostTokens * kRows];
                const Block block{expanded + at * bytes, nullptr, nullptr};
                loops.multiply_expanded(&block, index.header.spans, part.tile, totals);
                store_block(path, product, first + at, totals, part);
            }
        }
    }
    return tiles;
}

}  // namespace

void multiply(const IsaKernels& path, const Product* products, size_t count, Scratch& scratch,
              const Threads& threads) {
    scratch.inputs.clear(), scratch.tiles.clear(), scratch.input_of.clear(), scratch.works.clear();
    size_t bytes = 0, values = 0, read = 0;
    for (const Product* product = products; product != products + count; ++product) {
        const PackedIndex& index = *product->matrix.index;
        size_t at = 0;
        while (at < scratch.inputs.size() && !can_share_input(*scratch.inputs[at].product, *product)) ++at;
        if (at == scratch.inputs.size()) {
            const Quantized& input = scratch.inputs.emplace_back(plan_input(path, *product, bytes));
            for (size_t tile = 0; tile < input.tiles; ++tile) scratch.tiles.emplace_back(at, tile);
            bytes += input.tiles * input.tile_bytes;
            values += product->tokens * index.header.inputs;
        }
        const Quantized& input = scratch.inputs[at];
        const Tiling& first = tiling_for(*input.loops, std::min(input.most_tokens, product->tokens));
        scratch.input_of.push_back(at);
        scratch.works.push_back(
            {index.layout.blocks, index.layout.size / index.layout.blocks, first.blocks, input.tiles});
        read += index.layout.size * product->tokens;
    }
    if (scratch.lines.size() * kLine < bytes) scratch.lines.resize(bytes / kLine);
    threads.share(scratch.tiles.size(), values >= kLeastSharedInputs, [&](size_t task) {
        const auto [input, tile] = scratch.tiles[task];
        quantize_tile(path, scratch.inputs[input], Part(scratch.inputs[input], tile, scratch));
    });
    cut_panels(scratch.works, threads.count, scratch.panels);
    threads.share(scratch.panels.size(), read >= kLeastSharedBytes, [&](size_t task) {
        const Panel& panel = scratch.panels[task];
        const Quantized& input = scratch.inputs[scratch.input_of[panel.work]];
        const size_t done = multiply_expanded(path, products[panel.work], panel, input, scratch);
        for (size_t tile = done; tile < input.tiles; ++tile)
            multiply_tile(path, products[panel.work], panel, Part(input, tile, scratch));
    });
}

}  // namespace ovbench
