// Makes a path's row of the table of formats from its `Isa` and its tile sizes.
#pragma once

#include "activations.hpp"
#include "grouped.hpp"
#include "windowed.hpp"

namespace ovbench {
namespace {

// Tokens and blocks whose sums fit the registers together, and how many bytes ahead they are prefetched.
template <size_t kTokens, size_t kBlocks, size_t kAhead = 3072>
struct By {
    static_assert(kTokens <= kMostTokens && kBlocks <= kMostBlocks);

    template <class Loop>
    static constexpr Tiling kOf{kTokens, kBlocks, quantize<Loop::kPiece, Loop::kOffset>,
                                Loop::template multiply<kTokens, kBlocks, kAhead>,
                                kTokens == 1 ? Loop::template multiply<1, 1, 1024> : nullptr};
};

template <class... Sizes>
struct Tiles {
    template <class Loop>
    static constexpr Loops kOf{sizeof...(Sizes), {Sizes::template kOf<Loop>...}};
};

template <class Isa, class DenseTiles, Format kFormat>
constexpr Loops nibble_loops() {
    using Loop = Grouped<Isa, Nibbles<Isa, kFormat>>;
    constexpr Loops kPacked = DenseTiles::template kOf<Loop>;
    Loops loops = kPacked;
    if constexpr (Isa::kDot == Dot::kPairs && Isa::kParts == 2) {  // It is measured to pay with AVX2.
        constexpr size_t kTokens = kPacked.tilings[kPacked.count - 1].tokens;
        loops.expand = Loop::expand;
        loops.multiply_expanded = Grouped<Isa, Nibbles<Isa, kFormat, true>>::template multiply<kTokens, 1, 0>;
    }
    return loops;
}

template <class Isa, class WindowedTiles, class DenseTiles, class TwoOfFourTiles>
constexpr IsaKernels path(const char* name) {
    constexpr bool kNarrowIsSigned = Isa::kDot == Dot::kSigned, kFullIsSigned = Isa::kDot != Dot::kQuads;
    return {
        name,
        {WindowedTiles::template kOf<Windowed<Isa, kNarrowIsSigned>>,
         WindowedTiles::template kOf<Windowed<Isa, kFullIsSigned>>, nibble_loops<Isa, DenseTiles, kInt4>(),
         DenseTiles::template kOf<Grouped<Isa, Int8<Isa, kNarrowIsSigned>>>,
         DenseTiles::template kOf<Grouped<Isa, Int8<Isa, kFullIsSigned>>>,
         TwoOfFourTiles::template kOf<Grouped<Isa, TwoOfFour<Isa>>>, nibble_loops<Isa, DenseTiles, kInt5>()},
        store,
        gate};
}

}  // namespace
}  // namespace ovbench
