// How a warp of the GEMM multiplies 16 x 16 sums, which are two tiles, for one MMA atom's K.
#pragma once

#include "imbrex/tile/cuda/fragments.cuh"

namespace imbrex::tile::cuda {

template <class Atom, Lines HowA, Lines HowB>
struct WarpMma {
  template <class Tile>
  IMBREX_DEVICE static auto a(Tile tile, unsigned row, unsigned k) {
    return load_a<Atom, HowA>(tile, row, k);
  }

  template <class Tile>
  IMBREX_DEVICE static auto b(Tile tile, unsigned column, unsigned k) {
    return load_b<Atom, HowB>(tile, column, k);
  }

  template <class A, class B>
  IMBREX_DEVICE static void multiply(Accumulator* two, A a, B b) {
    multiply_pair<Atom>(two, a, b);
  }

  // Which of them a thread holds in `at[i]` of either tile.
  IMBREX_DEVICE static unsigned row(unsigned /*tile*/, int i) { return row_of_sum(i); }
  IMBREX_DEVICE static unsigned column(unsigned tile, int i) { return 8 * tile + column_of_sum(i); }
};

}  // namespace imbrex::tile::cuda
