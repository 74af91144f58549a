// AMX multiplies a span of a block by 16 tokens at once. Up to 8 tokens and windowed matrices take VNNI.
#include "activations.hpp"
#include "avx512.hpp"
#include "grouped.hpp"

namespace ovbench {
namespace {

using Bytes = Isa::Bytes;
using Ints = Isa::Ints;
using Floats = Isa::Floats;

constexpr size_t kTileTokens = 16, kBlocks = 2, kAhead = 1024;

// The compiler does not know that the tiles' instructions read and write memory.
OVBENCH_INLINE void fence(const void* memory) {
    asm volatile("" : : "r"(memory) : "memory");
}

// Tiles 0 and 1 hold sums, 2 and 3 weights, and 4 activations. OpenVINO gets its own shapes back.
class TileShapes {
public:
    explicit TileShapes(size_t depth) {
        Config own{};
        own.palette = 1;
        for (size_t tile = 0; tile < 5; ++tile) {
            own.bytes[tile] = tile == 4 ? depth : kLine;
            own.rows[tile] = tile / 2 == 1 ? depth / 4 : kTileTokens;
        }
        _tile_storeconfig(&before_);
        fence(&own), fence(&before_);
        _tile_loadconfig(&own);
    }
    ~TileShapes() {
        fence(&before_);
        _tile_loadconfig(&before_);
    }

private:
    struct alignas(kLine) Config {
        uint8_t palette, unused[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } before_;
};

// Four inputs of each row of a chunk, as signed bytes. int8 codes may lie too far from their zero points.
template <Format kFormat>
OVBENCH_INLINE Bytes weights_of(const Place<Isa>& place, size_t block, size_t step, Bytes zeros) {
    if constexpr (kFormat == kInt8Full) {
        return place.line(block, step) ^ 128;
    } else if constexpr (kFormat == kTwoOfFour) {
        const Bytes kept = Isa::bits(place.line(block, step / 4), step / 2 % 2 * 4, 15) - zeros;
        const Ints shifts = Ints(Isa::bits(place.line(block, 2), step / 2 * 2, 3)) << 3;
        Ints weights = {};
        OVBENCH_EACH(own, 2) {
            const int from = 8 * (step % 2 * 2 + own);
            weights |= (Ints(kept) >> from & 255) << (shifts >> from & 31);
        }
        return Bytes(weights);
    } else {
        return Nibbles<Isa, kFormat>::codes_of(place, block, step) - zeros;
    }
}

// One span of each block.
template <size_t kSpan>
struct Unpacked {
    Bytes lines[kBlocks][kSpan / 4];
    Floats scales[kBlocks];
    Ints zero_points[kBlocks];
};

template <Format kFormat, size_t kSpan>
OVBENCH_INLINE void unpack(Place<Isa>& place, const Spans& spans, Unpacked<kSpan>& to) {
    Bytes zeros[kBlocks];
    OVBENCH_EACH(block, kBlocks) {
        to.scales[block] = scales_of(place, block, spans);
        const Ints zero_points = zero_points_of(place, block, spans, kFormat == kInt5 ? 31 : 15);
        zeros[block] = Isa::lookup(Bytes(zero_points), TwoOfFour<Isa>::first_bytes());
        to.zero_points[block] = 128 - zero_points;
    }
    place.offset += kRows * (spans.scale_bytes + spans.zero_point_bytes());
    OVBENCH_EACH(chunk, kSpan / kChunk) {
        OVBENCH_EACH(block, kBlocks) {
            prefetch<kAhead>(place.of(block, 0), chunk_bytes(kFormat) / kLine + !chunk);
            OVBENCH_EACH(step, kChunk / 4)
            to.lines[block][chunk * kChunk / 4 + step] =
                weights_of<kFormat>(place, block, step, zeros[block]);
        }
        place.offset += chunk_bytes(kFormat);
    }
}

// The integer sums of one span for 16 tokens, which still need their scales.
template <Format kFormat, size_t kSpan>
struct Sums {
    Ints of_block[kBlocks][kTileTokens];
    const Unpacked<kSpan>* weights;
    const Token* stats;
    Floats* totals;

    OVBENCH_INLINE void add_to_totals(size_t tokens) const {
        const Floats scales[] = {weights->scales[0], weights->scales[1]};
        const Token* const of_tokens = stats;
        Floats* const to = totals;
        const Ints zero_points[] = {weights->zero_points[0], weights->zero_points[1]};
        OVBENCH_EACH(token, kTileTokens) {
            const Token own = of_tokens[token];
            OVBENCH_EACH(block, kBlocks) {
                Ints sum = of_block[block][token];
                if constexpr (kFormat == kInt8Full) sum += Isa::times(zero_points[block], own);
                Floats& total = to[block * tokens + token];
                total = Isa::fused(__builtin_convertvector(sum, Floats), scales[block] * own.scale, total);
            }
        }
    }
};

// While the tiles multiply, the vectors scale the sums before and unpack the span after.
template <Format kFormat, size_t kSpan>
void multiply_spans(const Block* blocks, const Spans spans, const Tile tile, float* out) {
    constexpr size_t kDepth = kSpan < kLine ? kSpan : kLine;
    const TileShapes shapes(kDepth);
    const size_t tokens = tile.tokens;
    std::memset(out, 0, kBlocks * tokens * sizeof(Floats));
    Unpacked<kSpan> unpacked[4];
    Sums<kFormat, kSpan> sums;
    Place<Isa> place{blocks, 0};
    unpack<kFormat>(place, spans, unpacked[0]);
    for (size_t span = 0; span < tile.spans; ++span) {
        if (span + 1 < tile.spans) unpack<kFormat>(place, spans, unpacked[(span + 1) % 4]);
        const Unpacked<kSpan>& weights = unpacked[span % 4];
        fence(unpacked);
        for (size_t first = 0; first < tokens; first += kTileTokens) {
            _tile_zero(0);
            _tile_zero(1);
            OVBENCH_EACH(part, kSpan / kDepth) {
                if (kSpan > kDepth || !first) {
                    _tile_loadd(2, weights.lines[0] + part * kDepth / 4, kLine);
                    _tile_loadd(3, weights.lines[1] + part * kDepth / 4, kLine);
                }
                _tile_loadd(4, tile.values + (span * kSpan + part * kDepth) * tokens + first * kDepth,
                            kDepth);
                _tile_dpbssd(0, 4, 2);
                _tile_dpbssd(1, 4, 3);
            }
            if (span || first) sums.add_to_totals(tokens);
            fence(&sums);
            _tile_stored(0, sums.of_block[0], kLine);
            _tile_stored(1, sums.of_block[1], kLine);
            fence(&sums);
            sums.weights = &weights;
            sums.stats = tile.stats + span * tokens + first;
            sums.totals = reinterpret_cast<Floats*>(out) + first;
        }
    }
    sums.add_to_totals(tokens);
}

template <Format kFormat>
void multiply(const Block* blocks, const Spans& spans, const Tile& tile, float* out) {
    (spans.inputs == 32   ? multiply_spans<kFormat, 32>
     : spans.inputs == 64 ? multiply_spans<kFormat, 64>
                          : multiply_spans<kFormat, 128>)(blocks, spans, tile, out);
}

// A token's part of a tile is one row of it.
void quantize_rows(const float* x, size_t inputs, const float* multipliers, const Tile& tile, size_t token) {
    (tile.span < kLine ? quantize<kChunk, 0> : quantize<kLine, 0>)(x, inputs, multipliers, tile, token);
}

template <Format kFormat>
void add_tilings(Loops& loops) {
    for (size_t tokens = kTileTokens; tokens <= kMostTokens; tokens += kTileTokens)
        loops.tilings[loops.count++] = {tokens, kBlocks, quantize_rows, multiply<kFormat>, nullptr};
}

}  // namespace

const IsaKernels& amx_path() {
    static const IsaKernels path = [] {
        IsaKernels own = kAvx512Vnni;
        own.name = "amx";
        add_tilings<kInt4>(own.of_format[kInt4]);
        add_tilings<kInt5>(own.of_format[kInt5]);
        add_tilings<kTwoOfFour>(own.of_format[kTwoOfFour]);
        add_tilings<kInt8Full>(own.of_format[kInt8Narrow]);
        add_tilings<kInt8Full>(own.of_format[kInt8Full]);
        return own;
    }();
    return path;
}

}  // namespace ovbench
