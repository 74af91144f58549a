// The loops over int4, int5, int8 and 2:4 matrices. Each of these types holds the integer sums of one span,
// for kTokens tokens and kVectors vectors of rows.
#pragma once

#include "vectors.hpp"

namespace ovbench {
namespace {

// The same place in each block.
template <class Isa>
struct Place {
    const Block* blocks;
    size_t offset;

    OVBENCH_INLINE const uint8_t* of(size_t vector, size_t bytes_a_row) const {
        return blocks[vector / Isa::kParts].stream + offset +
               vector % Isa::kParts * Isa::kLanes * bytes_a_row;
    }
    OVBENCH_INLINE typename Isa::Bytes line(size_t vector, size_t index) const {
        return load<typename Isa::Bytes>(of(vector, 4) + index * kLine);
    }
};

// This and the next take the place where a span starts.
template <class Isa>
OVBENCH_INLINE typename Isa::Floats scales_of(const Place<Isa>& span, size_t vector, const Spans& spans) {
    return spans.scale_bytes == 2   ? Isa::from_halves(span.of(vector, 2))
           : spans.scale_bytes == 4 ? load<typename Isa::Floats>(span.of(vector, 4))
                                    : typename Isa::Floats{} + 1;
}

template <class Isa>
OVBENCH_INLINE typename Isa::Ints zero_points_of(const Place<Isa>& span, size_t vector, const Spans& spans,
                                                 int largest) {
    return spans.zero_points == kInScales ? Isa::from_shorts(span.of(vector, 2)) & largest
           : spans.zero_points == kByteForEachRow
               ? Isa::from_bytes(span.of(vector, 1) + kRows * spans.scale_bytes)
               : typename Isa::Ints{} + spans.zero_point;
}

template <class Isa>
OVBENCH_INLINE typename Isa::Bytes four_inputs(const int8_t* x) {
    return typename Isa::Bytes(typename Isa::Ints{} + load<int32_t>(x));
}

// The codes are multiplied as they are. Their zero point comes in once, times the sum of the activations.
template <class Isa, size_t kTokens, size_t kVectors, int kTakenFromCodes>
struct DenseSums {
    typename Isa::Ints sums[kTokens][kVectors];

    OVBENCH_INLINE DenseSums(const typename Isa::Ints (&zero_points)[kVectors], const Token* tokens) {
        OVBENCH_EACH(token, kTokens) OVBENCH_EACH(vector, kVectors) {
            sums[token][vector] = Isa::times(kTakenFromCodes - zero_points[vector], tokens[token]);
        }
    }
    OVBENCH_INLINE typename Isa::Ints sum(size_t token, size_t vector) const { return sums[token][vector]; }
};

// int4 or int5. Expanded, they lie as int8 does, with a byte for each code.
template <class Isa, Format kFormat, bool kIsExpanded = false>
struct Nibbles {
    using Bytes = typename Isa::Bytes;
    static constexpr int kOffset = 0, kLargest = kFormat == kInt5 ? 31 : 15;
    static constexpr size_t kChunkBytes = chunk_bytes(kIsExpanded ? kInt8Full : kFormat);
    static constexpr size_t kSteps = kChunk / 4,
                            kParts = kFormat == kInt5 ? 2 : 1;  // Whose sums fit 16 bits.

    template <size_t kTokens, size_t kVectors>
    struct Sums : DenseSums<Isa, kTokens, kVectors, 0> {
        using DenseSums<Isa, kTokens, kVectors, 0>::DenseSums;

        OVBENCH_INLINE void add(const Place<Isa>& place, const int8_t* x) {
            OVBENCH_EACH(part, kParts) {
                ChunkSums<Isa> own[kTokens][kVectors];
                OVBENCH_EACH(token, kTokens)
                OVBENCH_EACH(vector, kVectors) own[token][vector].start(this->sums[token][vector]);
                OVBENCH_EACH(within, kSteps / kParts) {
                    const size_t step = part * (kSteps / kParts) + within;
                    Bytes codes[kVectors];
                    OVBENCH_EACH(vector, kVectors) codes[vector] = codes_of(place, vector, step);
                    OVBENCH_EACH(token, kTokens) {
                        const auto inputs = four_inputs<Isa>(x + token * kChunk + 4 * step);
                        OVBENCH_EACH(vector, kVectors) own[token][vector].add(codes[vector], inputs);
                    }
                }
                OVBENCH_EACH(token, kTokens)
                OVBENCH_EACH(vector, kVectors) own[token][vector].finish(this->sums[token][vector]);
            }
        }
    };

    static OVBENCH_INLINE Bytes codes_of(const Place<Isa>& place, size_t vector, size_t step) {
        if constexpr (kIsExpanded) return place.line(vector, step);
        const Bytes low = Isa::bits(place.line(vector, step / 2), step % 2 * 4, 15);
        if constexpr (kFormat == kInt4) return low;
        const auto high = typename Isa::Shorts(place.line(vector, 4));
        return low | (Bytes(step < 4 ? high << (4 - step) : high >> (step - 4)) & 16);
    }
};

template <class Isa, bool kIsSigned>
struct Int8 {
    static constexpr int kOffset = 0, kLargest = 255;
    static constexpr size_t kChunkBytes = chunk_bytes(kInt8Full);

    template <size_t kTokens, size_t kVectors>
    struct Sums : DenseSums<Isa, kTokens, kVectors, 128 * kIsSigned> {
        using DenseSums<Isa, kTokens, kVectors, 128 * kIsSigned>::DenseSums;

        OVBENCH_INLINE void add(const Place<Isa>& place, const int8_t* x) {
            OVBENCH_EACH(step, kChunk / 4) {
                typename Isa::Bytes codes[kVectors];
                OVBENCH_EACH(vector, kVectors)
                codes[vector] = place.line(vector, step) ^ uint8_t(128 * kIsSigned);
                OVBENCH_EACH(token, kTokens) {
                    const auto inputs = four_inputs<Isa>(x + token * kChunk + 4 * step);
                    OVBENCH_EACH(vector, kVectors) {
                        auto& sum = this->sums[token][vector];
                        if constexpr (kIsSigned) {
                            sum = signed_dot<Isa>(sum, codes[vector], inputs);
                        } else {
                            sum = Isa::dot(sum, codes[vector], inputs);
                        }
                    }
                }
            }
        }
    };
};

// Each row picks other activations, so their sum is of no use, and the weights are made signed instead.
// Where the activations must then be unsigned, their offset times the sum of the weights is taken back.
template <class Isa>
struct TwoOfFour {
    using Bytes = typename Isa::Bytes;
    using Ints = typename Isa::Ints;
    static constexpr int kOffset = Isa::kDot == Dot::kSigned ? 0 : 128, kLargest = 15;
    static constexpr size_t kChunkBytes = chunk_bytes(kTwoOfFour);

    template <size_t kTokens, size_t kVectors>
    struct Sums {
        Ints sums[kTokens][kVectors], offsets[kVectors];
        Bytes zeros[kVectors];

        OVBENCH_INLINE Sums(const Ints (&zero_points)[kVectors], const Token*) {
            OVBENCH_EACH(vector, kVectors) {
                zeros[vector] = Isa::lookup(Bytes(zero_points[vector]), first_bytes());
                offsets[vector] = Ints{};
                OVBENCH_EACH(token, kTokens) sums[token][vector] = Ints{};
            }
        }

        // A vector at a time, as their weights and positions together would not fit the registers.
        OVBENCH_INLINE void add(const Place<Isa>& place, const int8_t* x) {
            OVBENCH_EACH(vector, kVectors) {
                ChunkSums<Isa> own[kTokens];
                Bytes added = {};  // The 4 weights of a byte's place fit it.
                OVBENCH_EACH(token, kTokens) own[token].start(sums[token][vector]);
                OVBENCH_EACH(step, kChunk / 8) {
                    const Bytes weights =
                        Isa::bits(place.line(vector, step / 2), step % 2 * 4, 15) - zeros[vector];
                    const Bytes positions = positions_of(place.line(vector, 2), step);
                    added = pinned(added + weights);
                    OVBENCH_EACH(token, kTokens) {
                        const int64_t eight = load<int64_t>(x + token * kChunk + 8 * step);
                        own[token].add(Isa::lookup(Bytes(typename Isa::Longs{} + eight), positions), weights);
                    }
                }
                OVBENCH_EACH(token, kTokens) own[token].finish(sums[token][vector]);
                if constexpr (kOffset != 0)
                    offsets[vector] = Isa::dot(offsets[vector], Bytes{} + uint8_t(kOffset), added);
            }
        }

        OVBENCH_INLINE Ints sum(size_t token, size_t vector) const {
            return sums[token][vector] - offsets[vector];
        }
    };

    // Among 8 inputs. x86 ignores bits 4 to 6 of a position, so there two steps share the masking.
    static OVBENCH_INLINE Bytes positions_of(Bytes line, size_t step) {
        if constexpr (Isa::kDot == Dot::kSigned) {
            return Isa::bits(line, 2 * step, 3) | Bytes(Ints{} + 0x04040000);
        } else {
            const Bytes both = Isa::bits(line, step % 2 * 2, 0x33) | Bytes(Ints{} + 0x44440000);
            return Bytes(typename Isa::Shorts(both) >> (step / 2 * 4));
        }
    }

    static OVBENCH_INLINE Bytes first_bytes() {
        static constexpr int8_t kOfEachLane[] = {0, 0, 0, 0, 4, 4, 4, 4, 8, 8, 8, 8, 12, 12, 12, 12};
        return Isa::table(kOfEachLane);
    }
};

template <class Isa, class Codes>
struct Grouped {
    using Floats = typename Isa::Floats;
    static constexpr size_t kPiece = kChunk, kParts = Isa::kParts;
    static constexpr int kOffset = Codes::kOffset;

    template <size_t kTokens, size_t kBlocks, size_t kAhead>
    static void multiply(const Block* blocks, const Spans& given, const Tile& tile, float* out) {
        constexpr size_t kVectors = kBlocks * kParts;
        const Spans spans = given;
        Floats totals[kBlocks][kTokens][kParts];
        OVBENCH_EACH(token, kTokens)
        OVBENCH_EACH(vector, kVectors) totals[vector / kParts][token][vector % kParts] = Floats{};
        Place<Isa> place{blocks, 0};
        const int8_t* x = tile.values;
        for (const Token *tokens = tile.stats, *end = tokens + tile.spans * kTokens; tokens != end;
             tokens += kTokens) {
            const Place<Isa> span = place;
            OVBENCH_EACH(block, kBlocks) prefetch<kAhead>(blocks[block].stream + place.offset, 1);
            typename Isa::Ints zero_points[kVectors];
            OVBENCH_EACH(vector, kVectors)
            zero_points[vector] = zero_points_of(span, vector, spans, Codes::kLargest);
            place.offset += kRows * (spans.scale_bytes + spans.zero_point_bytes());
            typename Codes::template Sums<kTokens, kVectors> sums(zero_points, tokens);
            const int8_t* const last = x + spans.inputs * kTokens;
            do {
                OVBENCH_EACH(block, kBlocks)
                prefetch<kAhead>(blocks[block].stream + place.offset, Codes::kChunkBytes / kLine);
                sums.add(place, x);
                place.offset += Codes::kChunkBytes;
            } while ((x += kChunk * kTokens) != last);
            OVBENCH_EACH(vector, kVectors) {
                const Floats scale = scales_of(span, vector, spans);
                OVBENCH_EACH(token, kTokens) {
                    Floats& total = totals[vector / kParts][token][vector % kParts];
                    total = Isa::fused(__builtin_convertvector(sums.sum(token, vector), Floats),
                                       scale * tokens[token].scale, total);
                }
            }
        }
        std::memcpy(out, totals, sizeof totals);
    }

    static void expand(const Block& block, const Spans& spans, size_t count, uint8_t* out) {
        const size_t before = kRows * (spans.scale_bytes + spans.zero_point_bytes());
        for (Place<Isa> place{&block, 0}; count--;) {
            std::memcpy(out, block.stream + place.offset, before);
            place.offset += before, out += before;
            for (size_t done = 0; done < spans.inputs; done += kChunk, place.offset += Codes::kChunkBytes) {
                OVBENCH_EACH(step, kChunk / 4) OVBENCH_EACH(part, kParts) {
                    const auto codes = Codes::codes_of(place, part, step);
                    std::memcpy(out, &codes, sizeof codes);
                    out += sizeof codes;
                }
            }
        }
    }
};

}  // namespace
}  // namespace ovbench
