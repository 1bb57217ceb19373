// Adds a product of low rank to a part of C that is still in cache.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/low_rank_work.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu {

// A tile that is not `Whole` has one vector, of which `lanes` lie inside C.
template <int Rows, int Vectors, bool Whole>
IMBREX_FLATTEN void update_tile(const LowRankUpdate& update, Matrix<float> c, Index column, int lanes) {
  Floats sums[Rows][Vectors];
  unrolled<Rows>([&](auto i) { unrolled<Vectors>([&](auto j) { sums[i][j] = 0.F; }); });
  const float *left = update.left.data, *right = update.right.data + column;
  const Index left_stride = update.left.row_stride, right_stride = update.right.row_stride;
#pragma GCC unroll 1
  for (const float* end = left + update.rank; left != end; ++left, right += right_stride) {
    Floats columns[Vectors];  // NOLINT(misc-const-correctness)
    unrolled<Vectors>([&](auto j) { columns[j] = Cursor<Whole>{j * width, lanes}.load(right); });
    unrolled<Rows>([&](auto i) {
      const Floats element = left[i * left_stride];
      unrolled<Vectors>([&](auto j) { isa::accumulate(sums[i][j].raw, element.raw, columns[j].raw); });
    });
    unrolled<Vectors>([&](auto j) { isa::keep_alive(columns[j].raw); });
  }
  float* row = c.data + column;
  unrolled<Rows>([&](auto i) {
    unrolled<Vectors>([&](auto j) {
      // Subtracting a zero keeps the sign of a zero in C, which adding one would not.
      const Cursor<Whole> at{j * width, lanes};
      at.store(row, at.load(row) - (Floats(0.F) - sums[i][j]));
    });
    row += c.row_stride;
    hide(row);
  });
}

// A tile has as many accumulators as the float32 micro-kernel, in the shape that suits the rows that are at hand.
constexpr int most_update_rows = std::max(micro_rows, isa::int8_rows);

template <int Rows>
[[gnu::noinline]] IMBREX_FLATTEN void update_rows(const LowRankUpdate update, Matrix<float> c, Index columns) {
  constexpr int vectors = micro_rows * micro_vectors / std::max(Rows, 4);
  Index column = 0;
  for (; column + Index{vectors} * width <= columns; column += Index{vectors} * width)
    update_tile<Rows, vectors, true>(update, c, column, width);
  for (; column + width <= columns; column += width) update_tile<Rows, 1, true>(update, c, column, width);
  if (column < columns) update_tile<Rows, 1, false>(update, c, column, static_cast<int>(columns - column));
}

template <int... Number>
constexpr auto update_rows_table(std::integer_sequence<int, Number...> /*numbers*/) {
  return std::array{&update_rows<Number + 1>...};
}

inline void add_thin_update(const LowRankUpdate& update, Matrix<float> c, Span rows, Span columns) {
  static constexpr auto kernels = update_rows_table(std::make_integer_sequence<int, most_update_rows>{});
  for (Index row = rows.first, tiles = ceil_div(rows.count, most_update_rows); tiles > 0; --tiles) {
    const Index count = ceil_div(rows.end() - row, tiles);
    kernels[count - 1]({update.left.from(row, 0), update.right.from(0, columns.first), update.rank},
                       c.from(row, columns.first), columns.count);
    row += count;
  }
}

// Transposes the right factor into L1, a few register tiles at a time.
[[gnu::noinline]] inline void add_update_by_columns(const LowRankUpdate& update, Matrix<float> c, Span rows,
                                                    Span columns) {
  constexpr Index step = 96;
  alignas(64) float thin[LowRankUpdate::most_rank_by_columns * step];
  for (Index first = columns.first; first < columns.end(); first += step) {
    const Index count = std::min(step, columns.end() - first);
    stage(update.right.from(0, first), update.rank, count, thin, step);
    add_thin_update({update.left, {thin, step, 1}, update.rank}, c.from(0, first), rows, {0, count});
  }
}

// Each element gains one chain of multiply-adds from zero, so its bits do not depend on how C is cut into parts.
inline void add_update(const LowRankUpdate& update, Matrix<float> c, Span rows, Span columns) {
  (update.right.column_stride == 1 ? add_thin_update : add_update_by_columns)(update, c, rows, columns);
}

}  // namespace imbrex::tile::cpu
