// What a CPU's own target is asked to do for low-rank adapters. The operators fill these structs in, so this header
// includes no instruction set. A thin matrix is in float32, and its rows are contiguous.
#pragma once

#include "imbrex/tile/work.h"

namespace imbrex::tile {

// C gains left (rows by rank) times right (rank by columns). Both are thin, but for one case. Up to these limits, the
// columns of `right` may be contiguous in place of its rows, so that decoding reads an adapter where it lies.
struct LowRankUpdate {
  static constexpr Index most_rows_by_columns = 16, most_rank_by_columns = 64;

  Matrix<const float> left, right;
  Index rank = 0;
};

// Computes out (rows by rank) = scale * wide thin^T, where `thin` is rank by columns. The result is thin too.
struct RowProduct {
  Matrix<const float> thin;
  Index rank;
  float scale;
  Matrix<float> out;
};

// Computes out (rank by columns) = thin^T wide, where `thin` is rows by rank.
struct ColumnProduct {
  Matrix<const float> thin;
  Index rank;
  AnyMatrix out;
};

// All these products share one pass over the wide matrix, which has any strides and format.
template <class Product>
struct WidePass {
  AnyMatrix wide;
  Index rows, columns;
  Items<Product> products;
};

// Makes a matrix thin. Each row of `to` has room for whole cache lines.
struct ThinCopy {
  AnyMatrix from;
  Index rows, columns;
  Matrix<float> to;
};

// The jobs of one parallel region. None reads what another writes.
struct ThinWork {
  Items<WidePass<RowProduct>> row_passes;
  Items<WidePass<ColumnProduct>> column_passes;
  Items<ThinCopy> copies;
};

}  // namespace imbrex::tile
