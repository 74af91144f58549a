// The path that the others are checked against: one lane at a time, and not unrolled.
#undef OVBENCH_UNROLLED
#define OVBENCH_UNROLLED _Pragma("GCC unroll 1")
#include "table.hpp"

namespace ovbench {
namespace {

template <class Vector, class Lane>
__attribute__((noinline)) Vector each(const Lane& lane) {
    Vector vector{};
    for (size_t index = 0; index < sizeof vector / sizeof vector[0]; ++index) vector[index] = lane(index);
    return vector;
}

float from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, units = (bits & 1023) + 1024 * (exponent > 0);
    return __builtin_ldexpf(bits >> 15 ? -units : units, (exponent ? exponent : 1) - 25);
}

struct Isa : Vectors<16> {
    static constexpr Dot kDot = Dot::kSigned;

    static Ints dot(Ints sums, Bytes a, Bytes b) {
        return each<Ints>([&](size_t lane) {
            int32_t sum = sums[lane];
            for (size_t at = 4 * lane; at < 4 * lane + 4; ++at) sum += int8_t(a[at]) * int8_t(b[at]);
            return sum;
        });
    }
    static Bytes table(const int8_t* bytes) { return load<Bytes>(bytes); }
    static Bytes lookup(Bytes table, Bytes positions) {
        return each<Bytes>([&](size_t at) { return table[positions[at]]; });
    }
    static Ints from_bytes(const uint8_t* at) {
        return each<Ints>([&](size_t lane) { return at[lane]; });
    }
    static Ints from_shorts(const uint8_t* at) {
        return each<Ints>([&](size_t lane) { return load<int16_t>(at + 2 * lane); });
    }
    static Floats from_halves(const uint8_t* at) {
        return each<Floats>([&](size_t lane) { return from_half(load<uint16_t>(at + 2 * lane)); });
    }
    static Ints times(Ints small, const Token& token) { return small * int32_t(token.sum); }
    static Floats fused(Floats a, Floats b, Floats c) {
        return each<Floats>([&](size_t lane) { return __builtin_fmaf(a[lane], b[lane], c[lane]); });
    }
};

using OneByOne = Tiles<By<1, 1>>;

}  // namespace

const IsaKernels kPlain = path<Isa, OneByOne, OneByOne, OneByOne>("plain");

}  // namespace ovbench
