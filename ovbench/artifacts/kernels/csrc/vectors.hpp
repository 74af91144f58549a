// What the loops ask of an instruction set. Each path compiles them with its own flags, so they have internal
// linkage and call no inline function of the standard library: the linker could keep the wrong copy.
//
// An `Isa` derives from Vectors, whose 32-bit lanes are rows of a block, and has:
//   kDot
//   dot(sums, a, b)        adds the 4 byte products of each lane
//   table(bytes), lookup(table, positions)   16 bytes in every part of a vector, and a choice among them
//   from_bytes, from_shorts, from_halves   a lane from each uint8, int16 or f16
//   times(small, token)    the token's sum, times numbers that fit 16 bits
//   fused(a, b, c)         a * b + c, rounded once
// and with Dot::kPairs also pairs(a, b), widened(pairs) and with_sign_of(a, b).
#pragma once

#include <cstring>

#include "isa.hpp"

// Only unrolled loops keep their sums in registers. Checks define it as nothing, to compile sooner.
#ifndef OVBENCH_UNROLLED
#define OVBENCH_UNROLLED _Pragma("GCC unroll 16")
#endif
#define OVBENCH_EACH(index, count) OVBENCH_UNROLLED for (size_t index = 0; index < (count); ++index)
#define OVBENCH_INLINE __attribute__((always_inline)) inline

namespace ovbench {
namespace {

enum class Dot {
    kQuads,   // Unsigned by signed bytes, exactly.
    kPairs,   // The same, but two products are added in 16 bits first, and can saturate.
    kSigned,  // Signed by signed bytes, of which the second is within 127.
};

template <size_t kBytes>
struct Vectors {
    static constexpr size_t kParts = kLine / kBytes, kLanes = kBytes / 4;  // Vectors of a line, rows of one.
    typedef uint8_t Bytes __attribute__((vector_size(kBytes)));
    typedef uint16_t Shorts __attribute__((vector_size(kBytes)));
    typedef int32_t Ints __attribute__((vector_size(kBytes)));
    typedef int64_t Longs __attribute__((vector_size(kBytes)));
    typedef float Floats __attribute__((vector_size(kBytes)));

    static OVBENCH_INLINE Bytes bits(Bytes bytes, int from, uint8_t mask) {
        return Bytes(Shorts(bytes) >> from) & mask;
    }
};

template <class To>
OVBENCH_INLINE To load(const void* from) {
    To to;
    std::memcpy(&to, from, sizeof to);
    return to;
}

// Hardware prefetchers stop at page ends, and mapped weights may lie in small pages. The second-level cache
// has more reads in flight than the first, so they go there.
template <size_t kAhead>
OVBENCH_INLINE void prefetch(const uint8_t* stream, size_t lines) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(stream) + kAhead;
    OVBENCH_EACH(line, kAhead ? lines : 0)
    __builtin_prefetch(reinterpret_cast<const void*>(ahead + line * kLine), 0, 2);
}

// The compiler would reorder a chain of integer sums, and run out of registers.
template <class Vector>
OVBENCH_INLINE Vector pinned(Vector vector) {
#ifdef __AVX2__
    asm("" : "+v"(vector));
#endif
    return vector;
}

template <class Isa, class Ints, class Bytes>
OVBENCH_INLINE Ints signed_dot(Ints sums, Bytes weights, Bytes x) {
    if constexpr (Isa::kDot == Dot::kSigned) {
        return Isa::dot(sums, weights, x);
    } else {  // The weights hand their signs to the activations, so a pair stays within 2 * 128 * 127.
        return Isa::dot(sums, Isa::with_sign_of(weights, weights), Isa::with_sign_of(x, weights));
    }
}

// Sums of a chunk of 4-bit weights, or of half a one of 5-bit ones. Those fit 16 bits, which saves widening
// each product.
template <class Isa, bool kInShorts = Isa::kDot == Dot::kPairs>
struct ChunkSums {
    typename Isa::Ints sums;

    OVBENCH_INLINE void start(typename Isa::Ints before) { sums = before; }
    OVBENCH_INLINE void add(typename Isa::Bytes a, typename Isa::Bytes b) { sums = Isa::dot(sums, a, b); }
    OVBENCH_INLINE void finish(typename Isa::Ints& all) const { all = sums; }
};

template <class Isa>
struct ChunkSums<Isa, true> {
    typename Isa::Shorts sums;

    OVBENCH_INLINE void start(typename Isa::Ints) { sums = typename Isa::Shorts{}; }
    OVBENCH_INLINE void add(typename Isa::Bytes a, typename Isa::Bytes b) {
        sums = pinned(sums + Isa::pairs(a, b));
    }
    OVBENCH_INLINE void finish(typename Isa::Ints& all) const { all += Isa::widened(sums); }
};

}  // namespace
}  // namespace ovbench
