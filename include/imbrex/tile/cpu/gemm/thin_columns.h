// Multiplies each column of a wide matrix with the few columns of thin ones, as the gradients of adapters do.
//
// The lanes run along the wide matrix's rows, and a task sums all of them, so there are no partial results to add up.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/low_rank_work.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu::thin_columns {

constexpr int tile_vectors = 3, tile_ranks = micro_rows * micro_vectors / tile_vectors;
constexpr Index tile_columns = Index{tile_vectors} * width;
constexpr Index step_rows = 64, step_columns = 48;  // A step stays in L1.
constexpr Index most_task_columns = 4 * step_columns;

inline Index total_rank(const WidePass<ColumnProduct>& pass) {
  Index total = 0;
  for (const ColumnProduct& product : pass.products) total += product.rank;
  return total;
}

inline Index scratch_floats(const WidePass<ColumnProduct>& pass) {
  return step_rows * step_columns + total_rank(pass) * most_task_columns;
}

template <class T>
struct Tile {
  Matrix<T> wide;
  Matrix<const float> thin;
  float* totals;  // Its rows are `most_task_columns` apart.
  Index rows;
  const char* ahead;  // The tile prefetches as many rows from here, which are `ahead_stride` bytes apart.
  Index ahead_stride;
};

template <int Ranks, class T>
[[gnu::noinline]] IMBREX_FLATTEN void multiply_tile(const Tile<T>& tile) {
  Floats sums[Ranks][tile_vectors];
  unrolled<Ranks>([&](auto i) { unrolled<tile_vectors>([&](auto j) { sums[i][j] = 0.F; }); });
  const T* wide = tile.wide.data;
  const float* thin = tile.thin.data;
  const Index wide_stride = tile.wide.row_stride, thin_stride = tile.thin.row_stride, ahead_stride = tile.ahead_stride;
  const char* ahead = tile.ahead;
  for (Index left = tile.rows, offset = 0; left > 0; --left, offset += ahead_stride) {
    unrolled<ceil_div(tile_columns * Index{sizeof(T)}, 64)>([&](auto line) { prefetch(ahead, offset + line * 64); });
    Floats columns[tile_vectors];  // NOLINT(misc-const-correctness)
    unrolled<tile_vectors>([&](auto j) { columns[j] = load(wide + j * width); });
    unrolled<Ranks>([&](auto i) {
      const Floats element = thin[i];
      unrolled<tile_vectors>([&](auto j) { isa::accumulate(sums[i][j].raw, element.raw, columns[j].raw); });
    });
    unrolled<tile_vectors>([&](auto j) { isa::keep_alive(columns[j].raw); });
    wide += wide_stride;
    thin += thin_stride;
  }
  float* const totals = tile.totals;
  unrolled<Ranks>([&](auto i) {
    unrolled<tile_vectors>([&](auto j) {
      float* total = totals + i * most_task_columns + j * width;
      store(total, load(total) + sums[i][j]);
    });
  });
}

template <class T>
void multiply_ranks(Tile<T> tile, Index ranks) {
  const auto take = [&](auto count) {
    for (; ranks >= count; ranks -= count) {
      multiply_tile<count>(tile);
      tile.thin.data += count;
      tile.totals += count * most_task_columns;
    }
  };
  take(std::integral_constant<int, tile_ranks>{});
  take(std::integral_constant<int, tile_ranks / 2>{});
  take(std::integral_constant<int, 1>{});
}

// Returns a step with `step_columns` adjacent columns, which is a copy in `staged` unless it lies so already.
inline AnyMatrix whole_step(AnyMatrix step, Index rows, Index columns, float* staged) {
  if (step.column_stride == 1 && columns == step_columns) return step;
  if (columns < step_columns) std::fill_n(staged, rows * step_columns, 0.F);
  stage(step, rows, columns, staged, /*to_stride=*/step_columns);
  return {staged, step_columns, 1};
}

// Computes at most `most_task_columns` columns of all the pass's results.
inline void multiply(const WidePass<ColumnProduct>& pass, Span columns, float* scratch) {
  float *staged = scratch, *totals = scratch + step_rows * step_columns;
  std::fill_n(totals, total_rank(pass) * most_task_columns, 0.F);
  for (Index row = 0; row < pass.rows; row += step_rows) {
    const Index rows = std::min(step_rows, pass.rows - row);
    for (Index column = columns.first; column < columns.end(); column += step_columns) {
      const Index count = std::min(step_columns, columns.end() - column);
      const AnyMatrix step = pass.wide.from(row, column), source = whole_step(step, rows, count, staged);
      const AnyMatrix next = column + count < columns.end()
                                 ? step.from(0, count)
                                 : pass.wide.from(std::min(row + rows, pass.rows - 1), columns.first);
      with_elements(source, [&](auto wide) {
        for (Index j = 0; j < count; j += tile_columns) {
          float* total = totals + (column - columns.first + j);
          for (const ColumnProduct& product : pass.products) {
            multiply_ranks<std::remove_pointer_t<decltype(wide.data)>>(
                {wide.from(0, j), product.thin.from(row, 0), total, rows,
                 static_cast<const char*>(next.data) + j * next.element_bytes(),
                 next.row_stride * next.element_bytes()},
                product.rank);
            total += product.rank * most_task_columns;
          }
        }
      });
    }
  }
  for (const ColumnProduct& product : pass.products) {
    unstage(totals, most_task_columns, product.rank, columns.count, product.out.from(0, columns.first));
    totals += product.rank * most_task_columns;
  }
}

}  // namespace imbrex::tile::cpu::thin_columns
