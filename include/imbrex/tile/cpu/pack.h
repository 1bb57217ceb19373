// Copies blocks of a product's operands into the order in which the micro-kernel reads them.
#pragma once

#include "imbrex/tile/cpu/micro_kernel.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu {

// Panels of `panel_columns`, one after the other, each `depth` rows long.
[[gnu::flatten]] inline void pack_b(Matrix<const float> b, Index depth, Index columns, float* packed) {
  // A few rows at a time if they are adjacent elements, so that the reads are long runs.
  const Index band = b.column_stride == 1 ? 8 : depth;
  for (Index k = 0; k < depth; k += band) {
    for (Index column = 0; column < columns; column += panel_columns) {
      stage(b.from(k, column), std::min(band, depth - k), std::min(panel_columns, columns - column),
            packed + column * depth + k * panel_columns, panel_columns);
    }
  }
}

// Panels of `micro_rows`, in which a column's elements are adjacent.
class PackedA {
 public:
  // Each column is copied in fours, whose excess the next column overwrites.
  static constexpr Index copied = round_up(micro_rows, 4);

  static Index floats(Index rows, Index depth) { return ceil_div(rows, micro_rows) * panel_floats(depth); }

  [[gnu::flatten]] PackedA(Matrix<const float> a, Index rows, Index depth, float* memory)
      : data_(memory), depth_(depth) {
    const Index whole = a.row_stride == 1 && rows >= copied ? (rows - copied) / micro_rows + 1 : 0;
    const Index stride = panel_floats(depth);
    for (Index k = 0; k < depth; ++k) {
      const float* column = a.at(0, k);
      float* to = memory + k * micro_rows;
      for (Index panel = 0; panel < whole; ++panel) {
        std::memcpy(to + panel * stride, column + panel * micro_rows, copied * sizeof(float));
      }
      for (Index row = whole * micro_rows; row < rows; ++row) {
        to[row / micro_rows * stride + row % micro_rows] = column[row * a.row_stride];
      }
    }
  }

  Matrix<const float> panel(Index first_row) const {
    return {data_ + first_row / micro_rows * panel_floats(depth_), 1, micro_rows};
  }

 private:
  // The extra line takes the last column's excess, and spreads the panels over the cache's sets.
  static Index panel_floats(Index depth) { return round_up(micro_rows * depth, 2 * line_floats) + line_floats; }

  const float* data_;
  Index depth_;
};

// Sums each row of a block that packing has just brought into cache.
[[gnu::flatten]] inline void sum_rows(Matrix<const float> a, Index rows, Index depth, float* sums, bool accumulate) {
  constexpr Index band = 32;
  float staged[band * width];
  for_each_cursor(0, rows, [&](auto at) {
    Floats total = 0.F;
    for (Index k = 0; k < depth; k += band) {
      const Index count = std::min(band, depth - k);
      Floats part = 0.F;
      if (a.row_stride == 1) {
        for (Index i = 0; i < count; ++i) part = part + at.load(a.at(0, k + i));
      } else {
        stage(a.from(at.column, k).transposed(), count, at.count, staged, width);
        for (Index i = 0; i < count; ++i) part = part + load(staged + i * width);
      }
      total = total + part;
    }
    at.store(sums, accumulate ? at.load(sums) + total : total);
  });
}

}  // namespace imbrex::tile::cpu
