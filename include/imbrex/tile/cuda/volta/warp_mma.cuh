// Volta's Tensor Cores. A warp's four quadpairs each multiply 8 x 8 x 4, and together cover 16 x 16 sums. There is no
// `ldmatrix`, but the instruction takes either operand either way, so ordinary loads fill its fragments.
#pragma once

#include "imbrex/tile/cuda/warp_mma.cuh"

namespace imbrex::tile::cuda {

struct VoltaAtom {
  using Element = Float16;
  using Copies = SynchronousCopies;
  static constexpr int oldest = volta, newest = turing - 1;
  static constexpr int most_shared_bytes = 64 << 10;
  static constexpr unsigned size_k = 8, warp_columns = 64;
};

template <Lines HowA, Lines HowB>
struct WarpMma<VoltaAtom, HowA, HowB> {
  template <class Tile>
  IMBREX_DEVICE static Words<4> a(Tile tile, unsigned row, unsigned k) {
    return load<HowA>(tile, row + in_square(row_half(), lane_number() / 16 * 4), k);
  }

  template <class Tile>
  IMBREX_DEVICE static Words<4> b(Tile tile, unsigned column, unsigned k) {
    return load<HowB>(tile, column + in_square(column_half(), lane_number() / 16 * 4), k);
  }

  IMBREX_DEVICE static void multiply(Accumulator* two, Words<4> a, Words<4> b) {
    IMBREX_UNROLL
    for (int i = 0; i < 4; i += 2) {
      quadpair_mma<HowA != Lines::k_major, HowB != Lines::k_major>(two, {{a.at[i], a.at[i + 1]}},
                                                                   {{b.at[i], b.at[i + 1]}});
    }
  }

  IMBREX_DEVICE static unsigned row(unsigned /*tile*/, int i) {
    return in_square(row_half(), lane_number() / 16 * 4 + (i & 2) + (lane_number() & 1));
  }

  IMBREX_DEVICE static unsigned column(unsigned tile, int i) {
    return in_square(column_half(), 4 * tile + (lane_number() & 2) + (i & 1));
  }

 private:
  IMBREX_DEVICE static unsigned row_half() { return lane_number() / 4 % 2; }
  IMBREX_DEVICE static unsigned column_half() { return lane_number() / 8 % 2; }

  // The halves' rows are interleaved by fours. A half-warp then reads one chunk of each line, and meets in no bank.
  IMBREX_DEVICE static unsigned in_square(unsigned half, unsigned own) { return own / 4 * 8 + half * 4 + own % 4; }

  // Two instructions' worth, for the four rows or columns of this lane's quad.
  template <Lines How, class Tile>
  IMBREX_DEVICE static Words<4> load(Tile tile, unsigned first, unsigned k) {
    const unsigned own = lane_number() % 4;
    if constexpr (How == Lines::k_major) {
      return read(reinterpret_cast<const Words<4>*>(tile.at(first + own, k)));
    } else {
      const Words<2> early = read(reinterpret_cast<const Words<2>*>(tile.at(k + own, first)));
      const Words<2> late = read(reinterpret_cast<const Words<2>*>(tile.at(k + 4 + own, first)));
      return {{early.at[0], early.at[1], late.at[0], late.at[1]}};
    }
  }
};

}  // namespace imbrex::tile::cuda
