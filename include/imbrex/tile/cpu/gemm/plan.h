// How a product is cut into jobs.
//
// An element is the sum, in order, of one chain of multiply-adds for each block of K. A very long K is summed in runs
// of blocks, and then the runs are added. Blocks and runs follow from the shape alone, and nothing else affects the
// result, so the rest may follow the thread count.
#pragma once

#include <limits>

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/isa/processor.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

// A packed block of B takes just over half of L2. The rest holds the passing rows of A and C.
inline Index packed_block_bytes() {
  const Index l2 = isa::processor().l2_bytes;
  return (l2 >= (256 << 10) && l2 <= (2 << 20) ? l2 : isa::usual_l2_bytes) / 16 * 9;  // a larger one is shared
}

struct GemmPlan {
  Index block_k = 1, k_blocks = 1;
  Index row_parts = 1, column_parts = 1;
  Index job_blocks = 1;  // A job takes so many blocks of K. If that is not all, each job has a C of its own.
  int workers = 1;

  bool splits_k() const { return job_blocks < k_blocks; }
  Index k_parts() const { return ceil_div(k_blocks, job_blocks); }
  Index jobs_per_matrix() const { return row_parts * column_parts * k_parts(); }
  Index most_rows(const Shape& shape) const { return round_up(ceil_div(shape.rows(), row_parts), micro_rows); }
  Index most_columns(const Shape& shape) const {
    return round_up(ceil_div(shape.columns(), column_parts), panel_columns);
  }
};

// Estimates the cycles that the busiest worker takes. The constants only have to rank the plans.
inline double estimated_time(const GemmWork& work, const GemmPlan& plan) {
  constexpr double multiply_add = 1.0 / 16, pack = 0.6, stream = 0.1, partial = 1.5, launch = 4000, job = 300,
                   shared_row = 500;
  const Shape& shape = work.result.shape;
  const auto rows = static_cast<double>(plan.most_rows(shape));
  const auto columns = static_cast<double>(std::min(plan.most_columns(shape), round_up(shape.columns(), width)));
  const auto size_k = static_cast<double>(plan.splits_k() ? plan.job_blocks * plan.block_k : work.size_k);
  const double read_a = work.a.column_stride() == 1 ? stream : pack;
  const double largest_job = job + size_k * (rows * columns * multiply_add + columns * pack + rows * read_a) +
                             (plan.splits_k() ? rows * columns * partial : 0);
  const auto rounds = static_cast<double>(ceil_div(shape.batch() * plan.jobs_per_matrix(), plan.workers));
  // Prefetchers run past the end of a job's part of a row, and take lines of C from the core beside it.
  const bool shares_rows = shape.batch() * plan.row_parts * plan.k_parts() < plan.workers;
  return largest_job * rounds + (plan.splits_k() ? launch : 0) +
         (shares_rows ? rows * shared_row * size_k / static_cast<double>(plan.block_k) : 0);
}

constexpr Index most_partials = 4 << 20;  // The jobs' own copies of C may hold so many floats.

// Returns the blocks in a run. Runs serve an output that is too large to have a copy for each block and too small to
// occupy many threads, such as the input gradient of a vocabulary's layer. One thread must sum in the same runs, so
// they are long enough for their copies of C to cost under a hundredth of the time.
inline Index blocks_in_a_run(const Shape& shape, Index k_blocks) {
  constexpr Index fewest_blocks = 16;
  const Index most_copies = most_partials / shape.elements();
  if (shape.batch() > 1 || k_blocks <= most_copies) return k_blocks;
  return ceil_div(k_blocks, std::max<Index>(1, std::min(most_copies, k_blocks / fewest_blocks)));
}

// Returns the steps of K in a block. The blocks are nearly equal.
inline Index float_block_k(Index size_k) {
  return round_up(ceil_div(size_k, ceil_div(size_k, isa::gemm_k)), line_floats);
}

inline GemmPlan plan_gemm(const GemmWork& work, const Context& context) {
  const Shape& shape = work.result.shape;
  const Index size_k = std::max<Index>(work.size_k, 1);
  const Index row_panels = ceil_div(shape.rows(), micro_rows), column_panels = ceil_div(shape.columns(), panel_columns);
  GemmPlan plan;
  plan.block_k = float_block_k(size_k);
  plan.k_blocks = ceil_div(size_k, plan.block_k);
  const Index run_blocks = plan.job_blocks = blocks_in_a_run(shape, plan.k_blocks);
  const Index widest = packed_block_bytes() / (plan.block_k * panel_columns * Index{sizeof(float)});
  const Index fewest_column_parts = plan.column_parts = ceil_div(column_panels, widest);
  const Index multiply_adds =
      shape.batch() * row_panels * micro_rows * round_up(shape.columns(), width) * (size_k + 16);
  plan.workers = workers_for(context, context.threads.count, multiply_adds / 16);
  if (plan.workers == 1) return plan;

  // Single blocks are added in the order in which one job would add them, so this split is free to follow the threads.
  const bool may_split = plan.k_blocks > 1 && shape.batch() == 1 && shape.elements() * plan.k_blocks <= most_partials;
  const Index enough = ceil_div(Index{4} * plan.workers, shape.batch());
  const Index most_column_parts = std::min(column_panels, fewest_column_parts + enough);
  const auto next = [](Index parts) { return parts + 1 + parts / 16; };
  GemmPlan best = plan;
  double best_time = std::numeric_limits<double>::max();
  for (int split = 0; split <= static_cast<int>(may_split); ++split) {
    plan.job_blocks = split != 0 ? 1 : run_blocks;
    for (plan.column_parts = fewest_column_parts; plan.column_parts <= most_column_parts;
         plan.column_parts = next(plan.column_parts)) {
      for (plan.row_parts = 1; plan.row_parts <= row_panels; plan.row_parts = next(plan.row_parts)) {
        const double time = estimated_time(work, plan);
        if (time < best_time) {
          best = plan;
          best_time = time;
        }
        if (plan.jobs_per_matrix() >= enough) break;
      }
    }
  }
  best.workers = static_cast<int>(std::min<Index>(best.workers, shape.batch() * best.jobs_per_matrix()));
  return best;
}

// Returns those of `columns` that `rows` of C need, in whole tiles. A lower triangle needs none past its diagonal.
inline Span wanted_columns(const GemmWork& work, Span rows, Span columns, Index tile_columns) {
  if (!work.is_lower_triangle) return columns;
  return {columns.first,
          std::min(columns.count, round_up(std::max<Index>(rows.end() - columns.first, 0), tile_columns))};
}

}  // namespace imbrex::tile::cpu
