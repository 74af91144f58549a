// Compiled twice: with the dot-product extension, and without.
#include <arm_neon.h>

#include "table.hpp"

namespace ovbench {
namespace {

struct Isa : Vectors<16> {
    static constexpr Dot kDot = Dot::kSigned;

    static Ints dot(Ints sums, Bytes first, Bytes second) {
        const auto a = int8x16_t(first), b = int8x16_t(second);
#ifdef OVBENCH_DOT_PRODUCT
        return Ints(vdotq_s32(int32x4_t(sums), a, b));
#else
        return Ints(vpadalq_s16(int32x4_t(sums),
                                vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b))));
#endif
    }
    static Bytes table(const int8_t* bytes) { return load<Bytes>(bytes); }
    static Bytes lookup(Bytes table, Bytes positions) {
        return Bytes(vqtbl1q_u8(uint8x16_t(table), uint8x16_t(positions)));
    }
    static Ints from_bytes(const uint8_t* at) {
        return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(at))))));
    }
    static Ints from_shorts(const uint8_t* at) { return Ints(vmovl_s16(load<int16x4_t>(at))); }
    static Floats from_halves(const uint8_t* at) { return Floats(vcvt_f32_f16(load<float16x4_t>(at))); }
    static Ints times(Ints small, const Token& token) { return small * int32_t(token.sum); }
    static Floats fused(Floats a, Floats b, Floats c) {
        return Floats(vfmaq_f32(float32x4_t(c), float32x4_t(a), float32x4_t(b)));
    }
};

using WindowedTiles = Tiles<By<1, 2>, By<2, 2>, By<4, 2>>;
using OtherTiles = Tiles<By<1, 2>, By<2, 1>, By<4, 1>>;

}  // namespace

#ifdef OVBENCH_DOT_PRODUCT
const IsaKernels kNeonDotProduct = path<Isa, WindowedTiles, OtherTiles, OtherTiles>("neon-dotprod");
#else
const IsaKernels kNeon = path<Isa, WindowedTiles, OtherTiles, OtherTiles>("neon");
#endif

}  // namespace ovbench
