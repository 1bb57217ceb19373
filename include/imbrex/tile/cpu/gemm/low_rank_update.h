// Adds a product of low rank to a part of C that is still in cache.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/low_rank_work.h"

namespace imbrex::tile::cpu {

// Only the last vector of a tile may be partial, and then `Whole` is false.
template <int Rows, int Vectors, bool Whole>
IMBREX_FLATTEN void update_tile(const LowRankUpdate& update, Matrix<float> c, Index column, int last_lanes) {
  const auto each = [](auto visit) {
    unrolled<Rows>([&](auto i) { unrolled<Vectors>([&](auto j) { visit(i, j); }); });
  };
  const auto cursor = [&](auto j) {
    return Cursor<Whole || (decltype(j)::value < Vectors - 1)>{j * width, last_lanes};
  };
  Floats sums[Rows][Vectors];
  each([&](auto i, auto j) { sums[i][j] = 0.F; });
  const float* left = update.left.data;
  const float* right = update.right.data + column;
#pragma GCC unroll 2
  for (Index k = 0; k < update.rank; ++k, ++left, right += update.right.row_stride) {
    Floats columns[Vectors];  // NOLINT(misc-const-correctness)
    unrolled<Vectors>([&](auto j) { columns[j] = cursor(j).load(right); });
    unrolled<Rows>([&](auto i) {
      const Floats element = left[i * update.left.row_stride];
      unrolled<Vectors>([&](auto j) { isa::accumulate(sums[i][j].raw, element.raw, columns[j].raw); });
    });
    unrolled<Vectors>([&](auto j) { isa::keep_alive(columns[j].raw); });
  }
  // Subtracting a zero keeps the sign of a zero in C, which adding one would not.
  each([&](auto i, auto j) {
    float* row = c.data + i * c.row_stride + column;
    cursor(j).store(row, cursor(j).load(row) - (Floats(0.F) - sums[i][j]));
  });
}

template <int Rows>
[[gnu::noinline]] void update_rows(const LowRankUpdate update, Matrix<float> c, Index columns) {
  Index column = 0;
  for (; column + panel_columns <= columns; column += panel_columns)
    update_tile<Rows, micro_vectors, true>(update, c, column, width);
  for (; column + width <= columns; column += width) update_tile<Rows, 1, true>(update, c, column, width);
  if (column < columns) update_tile<Rows, 1, false>(update, c, column, static_cast<int>(columns - column));
}

template <int... Number>
constexpr auto update_rows_table(std::integer_sequence<int, Number...> /*numbers*/) {
  return std::array{&update_rows<Number + 1>...};
}

// Each element gains one chain of multiply-adds from zero, so its bits do not depend on how C is cut into parts.
inline void add_update(const LowRankUpdate& update, Matrix<float> c, Span rows, Span columns) {
  static constexpr auto kernels = update_rows_table(std::make_integer_sequence<int, micro_rows>{});
  for (Index row = rows.first, tiles = ceil_div(rows.count, micro_rows); tiles > 0; --tiles) {
    const Index count = ceil_div(rows.end() - row, tiles);
    kernels[count - 1]({update.left.from(row, 0), update.right.from(0, columns.first), update.rank},
                       c.from(row, columns.first), columns.count);
    row += count;
  }
}

}  // namespace imbrex::tile::cpu
