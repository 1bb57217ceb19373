// Multiplies each row of a wide matrix with the few rows of thin ones, as an adapter does to its input.
//
// The lanes run along the sum, so every rank fills them and neither operand is packed.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/low_rank_work.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu::thin_rows {

constexpr int tile_ranks = 4, tile_rows = micro_rows * micro_vectors / tile_ranks;
constexpr Index step_rows = 6, most_step_columns = 640;  // A step stays in L1, beside a tile's rows of the thin matrix.
constexpr Index scratch_floats = step_rows * most_step_columns;

template <class T>
struct Tile {
  Matrix<T> wide;
  Matrix<const float> thin;
  Matrix<float> out;
  Index rows, ranks, columns;
  float scale;
  bool continues;         // The result is added to that of the earlier columns.
  const float* ahead[2];  // The tile prefetches these two rows of the next step.
};

// A tile at an edge repeats its last row or rank, so each element is summed in one way wherever it lies.
template <class T>
[[gnu::noinline]] IMBREX_FLATTEN void multiply_tile(const Tile<T>& tile) {
  const T* wide[tile_rows];
  const float* thin[tile_ranks];
  Floats sums[tile_rows][tile_ranks];  // NOLINT(misc-const-correctness)
  unrolled<tile_rows>([&](auto i) { wide[i] = tile.wide.at(std::min<Index>(i, tile.rows - 1), 0); });
  unrolled<tile_ranks>([&](auto j) { thin[j] = tile.thin.at(std::min<Index>(j, tile.ranks - 1), 0); });
  unrolled<tile_rows>([&](auto i) { unrolled<tile_ranks>([&](auto j) { sums[i][j] = 0.F; }); });
  const float *first_ahead = tile.ahead[0], *second_ahead = tile.ahead[1];
  for_each_cursor(0, tile.columns, [&](auto at) {
    prefetch(first_ahead, at.column);
    prefetch(second_ahead, at.column);
    Floats rows[tile_rows];  // NOLINT(misc-const-correctness)
    unrolled<tile_rows>([&](auto i) { rows[i] = at.load(wide[i]); });
    unrolled<tile_ranks>([&](auto j) {
      const Floats factor = at.load(thin[j]);
      unrolled<tile_rows>([&](auto i) { isa::accumulate(sums[i][j].raw, rows[i].raw, factor.raw); });
      isa::keep_alive(factor.raw);
    });
    unrolled<tile_rows>([&](auto i) { isa::keep_alive(rows[i].raw); });
  });
  unrolled<tile_rows>([&](auto i) {
    if (i >= tile.rows) return;
    float* out = tile.out.data + i * tile.out.row_stride;
    alignas(64) float lanes[width];
    store(lanes, sums_of_four(sums[i]) * tile.scale);
    const auto write = [&](Index ranks) {
      if (!tile.continues) return static_cast<void>(std::copy_n(lanes, ranks, out));
      for (Index j = 0; j < ranks; ++j) out[j] += lanes[j];
    };
    tile.ranks == tile_ranks ? write(tile_ranks) : write(tile.ranks);
  });
}

// `wide` has just these rows and columns. Each call of `row_to_fetch` gives another row of the next step.
template <class T, class RowToFetch>
void multiply_step(const RowProduct& product, Matrix<T> wide, Span rows, Span columns, RowToFetch row_to_fetch) {
  for (Index rank = 0; rank < product.rank; rank += tile_ranks) {
    for (Index i = 0; i < rows.count; i += tile_rows) {
      multiply_tile<T>({wide.from(i, 0),
                        product.thin.from(rank, columns.first),
                        product.out.from(rows.first + i, rank),
                        std::min<Index>(tile_rows, rows.count - i),
                        std::min<Index>(tile_ranks, product.rank - rank),
                        columns.count,
                        product.scale,
                        columns.first > 0,
                        {row_to_fetch(), row_to_fetch()}});
    }
  }
}

// Computes some rows of all the pass's results. The columns are cut in a way that depends only on their number.
inline void multiply(const WidePass<RowProduct>& pass, Span rows, float* scratch) {
  const Index parts = std::max<Index>(1, ceil_div(pass.columns, most_step_columns));
  const Index step_columns = round_up(ceil_div(pass.columns, parts), line_floats);
  const bool is_read_in_place = pass.wide.column_stride == 1;
  for (Index part = 0; part < parts; ++part) {
    const Index column = part * step_columns, columns = std::min(step_columns, pass.columns - column);
    for (Index row = rows.first; row < rows.end(); row += step_rows) {
      const Index count = std::min(step_rows, rows.end() - row);
      const AnyMatrix step = pass.wide.from(row, column);
      if (!is_read_in_place) stage(step, count, columns, scratch, step_columns);
      const AnyMatrix source = is_read_in_place ? step : AnyMatrix{scratch, step_columns, 1};

      const bool restarts = row + count == rows.end() && part + 1 < parts;
      const Index next_row = restarts ? rows.first : row + count, next_column = restarts ? column + columns : column;
      Index fetched = 0;
      const auto row_to_fetch = [&] {
        const Index ahead = std::min(next_row + std::min(fetched++, step_rows - 1), pass.rows - 1);
        return static_cast<const float*>(pass.wide.from(ahead, next_column).data);
      };
      with_elements(source, [&](auto wide) {
        for (const RowProduct& product : pass.products)
          multiply_step(product, wide, {row, count}, {column, columns}, row_to_fetch);
      });
    }
  }
}

}  // namespace imbrex::tile::cpu::thin_rows
