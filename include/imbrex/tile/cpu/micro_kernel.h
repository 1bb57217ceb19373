// The register tile that every matrix product comes down to.
#pragma once

#include <algorithm>
#include <array>

#include "imbrex/tile/cpu/cursor.h"

namespace imbrex::tile::cpu {

using isa::micro_rows;
using isa::micro_vectors;
constexpr Index panel_columns = Index{micro_vectors} * width;

// Fetches a matrix into L2 a line at a time, between multiply-adds. A burst of prefetches would stall them.
class Lookahead {
 public:
  Lookahead() = default;

  Lookahead(Matrix<const float> matrix, Index rows, Index columns) : start_(matrix.data) {
    if (matrix.column_stride != 1) {
      matrix = matrix.transposed();
      std::swap(rows, columns);
    }
    if (matrix.column_stride != 1) return;
    stride_ = matrix.row_stride;
    length_ = columns + line_floats - 1;  // a row need not start on a line
    rows_left_ = rows;
  }

  void step() {
    if (rows_left_ <= 0) return;
    prefetch<2>(start_, row_ + column_);
    column_ += line_floats;
    if (column_ < length_) return;
    column_ = 0;
    row_ += stride_;
    --rows_left_;
  }

 private:
  const float* start_ = nullptr;
  Index row_ = 0, column_ = 0, stride_ = 0, length_ = 0, rows_left_ = 0;
};

// C = A B, or C += A B. A's elements are broadcast one at a time, so its strides are free. The rows
// of B and C are adjacent elements, and B's can be read in whole vectors.
struct Product {
  Matrix<const float> a, b;
  Matrix<float> c;
  Index depth;
  bool accumulate;
};

// Each element of C is one chain of multiply-adds from zero, whatever the tile's shape.
template <int Rows, int Vectors>
[[gnu::flatten]] void micro_kernel(const Product& product, int last_lanes, Lookahead& lookahead) {
  constexpr Index unroll = 4;
  const Index a_row = product.a.row_stride, a_step = product.a.column_stride, b_step = product.b.row_stride;
  const float* a = product.a.data;
  const float* b = product.b.data;

  Floats sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) sums[i][j] = 0.F;
  }

  const auto step = [&] {
    Floats columns[Vectors];
#pragma GCC unroll 4
    for (Index j = 0; j < Vectors; ++j) columns[j] = load(b + j * width);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Floats element = a[i * a_row];
#pragma GCC unroll 4
      for (int j = 0; j < Vectors; ++j) sums[i][j] = fma(element, columns[j], sums[i][j]);
    }
    a += a_step;
    b += b_step;
  };
  Lookahead ahead = lookahead;
  Index left = product.depth;
  for (; left >= unroll; left -= unroll) {
    ahead.step();
#pragma GCC unroll 4
    for (int k = 0; k < unroll; ++k) step();
  }
#pragma GCC unroll 1
  for (; left > 0; --left) step();
  lookahead = ahead;

  const Matrix<float> c = product.c;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
#pragma GCC unroll 4
    for (Index j = 0; j < Vectors; ++j) {
      float* row = c.data + i * c.row_stride;
      const auto write = [&](auto at) { at.store(row, accumulate ? at.load(row) + sums[i][j] : sums[i][j]); };
      if (j < Vectors - 1 || last_lanes == width) {
        write(Cursor<true>{j * width, width});
      } else {
        write(Cursor<false>{j * width, last_lanes});
      }
    }
  }
}

template <int... Number>
constexpr auto micro_kernel_table(std::integer_sequence<int, Number...> /*numbers*/) {
  return std::array{&micro_kernel<Number / micro_vectors + 1, Number % micro_vectors + 1>...};
}

// At most `micro_rows` by `panel_columns`.
inline void multiply_tile(const Product& product, Index rows, Index columns, Lookahead& lookahead) {
  static constexpr auto kernels = micro_kernel_table(std::make_integer_sequence<int, micro_rows * micro_vectors>{});
  const Index vectors = ceil_div(columns, width);
  kernels[(rows - 1) * micro_vectors + vectors - 1](product, static_cast<int>(columns - (vectors - 1) * width),
                                                    lookahead);
}

// Any size, for operands that are already in cache.
[[gnu::noinline]] inline void multiply(const Product& product, Index rows, Index columns, Lookahead lookahead = {}) {
  for (Index column = 0; column < columns; column += panel_columns) {
    for (Index row = 0; row < rows; row += micro_rows) {
      multiply_tile({product.a.from(row, 0), product.b.from(0, column), product.c.from(row, column), product.depth,
                     product.accumulate},
                    std::min<Index>(micro_rows, rows - row), std::min(panel_columns, columns - column), lookahead);
    }
  }
}

}  // namespace imbrex::tile::cpu
