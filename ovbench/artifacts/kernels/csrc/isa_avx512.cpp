// Compiled twice: with VNNI, and without.
#include "avx512.hpp"
#include "table.hpp"

namespace ovbench {
namespace {

using WindowedTiles = Tiles<By<1, 2>, By<2, 2>, By<4, 2>, By<6, 2>, By<8, 2>, By<12, 2>, By<16, 2>>;
#ifdef OVBENCH_DOT_PRODUCT
using DenseTiles = Tiles<By<1, 4>, By<2, 4>, By<3, 4>, By<4, 4>, By<6, 2>, By<8, 2>>;
using TwoOfFourTiles = Tiles<By<1, 4>, By<2, 4>, By<4, 2>, By<8, 2>>;
#else  // The 16-bit sums take registers too.
using DenseTiles = Tiles<By<1, 4>, By<2, 2>, By<3, 2>, By<4, 2>, By<6, 2>>;
using TwoOfFourTiles = Tiles<By<1, 4>, By<2, 2>, By<4, 2>>;
#endif

}  // namespace

#ifdef OVBENCH_DOT_PRODUCT
const IsaKernels kAvx512Vnni = path<Isa, WindowedTiles, DenseTiles, TwoOfFourTiles>("avx512-vnni");
#else
const IsaKernels kAvx512 = path<Isa, WindowedTiles, DenseTiles, TwoOfFourTiles>("avx512");
#endif

}  // namespace ovbench
