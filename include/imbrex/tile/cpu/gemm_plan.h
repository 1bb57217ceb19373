// How a product is cut into tasks.
//
// Only `block_depth` affects the result: an element is the sum, in order, of one chain of multiply-adds
// for each block of the depth. It follows from the depth alone, so the rest may follow the thread count.
#pragma once

#include <limits>

#include "imbrex/tile/cpu/micro_kernel.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

struct GemmPlan {
  Index block_depth = 1, depth_blocks = 1;
  Index row_parts = 1, column_parts = 1;
  bool splits_depth = false;  // each depth block is a task, with a C of its own: for small outputs
  int workers = 1;

  Index depth_parts() const { return splits_depth ? depth_blocks : 1; }
  Index tasks_per_matrix() const { return row_parts * column_parts * depth_parts(); }
};

// In cycles of one worker, roughly. The constants only have to rank the plans.
inline double estimated_time(const GemmWork& work, const GemmPlan& plan) {
  constexpr double multiply_add = 1.0 / 16, pack = 0.8, stream = 0.15, partial = 1.5, launch = 4000, task = 300;
  const Shape& shape = work.result.shape;
  const auto rows = static_cast<double>(ceil_div(ceil_div(shape.rows(), micro_rows), plan.row_parts) * micro_rows);
  const auto columns = static_cast<double>(
      std::min(ceil_div(ceil_div(shape.columns(), panel_columns), plan.column_parts) * panel_columns,
               round_up(shape.columns(), width)));
  const auto depth = static_cast<double>(plan.splits_depth ? plan.block_depth : work.depth);
  const double read_a = work.a.column_stride() == 1 ? stream : pack / 2;
  const double one = task + depth * (rows * columns * multiply_add + columns * pack + rows * read_a) +
                     (plan.splits_depth ? rows * columns * partial : 0);
  const auto rounds = static_cast<double>(ceil_div(shape.batch() * plan.tasks_per_matrix(), plan.workers));
  // Cores do not keep pace with each other, and the smaller a task, the less the first to finish waits.
  const double straggling = plan.workers > 1 ? 0.08 : 0;
  return one * (rounds + straggling) + (plan.splits_depth ? launch : 0);
}

inline GemmPlan plan_gemm(const GemmWork& work, const Context& context) {
  const Shape& shape = work.result.shape;
  GemmPlan plan;
  plan.block_depth =
      round_up(ceil_div(std::max<Index>(work.depth, 1), ceil_div(std::max<Index>(work.depth, 1), isa::gemm_depth)), 16);
  plan.depth_blocks = std::max<Index>(1, ceil_div(work.depth, plan.block_depth));
  const Index row_panels = ceil_div(shape.rows(), micro_rows), column_panels = ceil_div(shape.columns(), panel_columns);
  const Index widest = isa::gemm_block_bytes / (plan.block_depth * panel_columns * Index{sizeof(float)});
  const Index fewest_column_parts = plan.column_parts = ceil_div(column_panels, widest);
  plan.workers = workers_for(context, context.threads.count,
                             shape.batch() * row_panels * column_panels * panel_columns * (work.depth + 16) / 2);
  if (plan.workers == 1) return plan;

  constexpr Index most_partials = 4 << 20;  // floats
  const bool may_split =
      plan.depth_blocks > 1 && shape.batch() == 1 && shape.elements() * plan.depth_blocks <= most_partials;
  const Index enough = ceil_div(Index{8} * plan.workers, shape.batch());
  const auto next = [](Index parts) { return parts + 1 + parts / 8; };
  GemmPlan best = plan;
  double best_time = std::numeric_limits<double>::max();
  for (int split = 0; split <= static_cast<int>(may_split); ++split) {
    plan.splits_depth = split != 0;
    const Index most_column_parts = std::min(column_panels, fewest_column_parts + enough);
    for (plan.column_parts = fewest_column_parts; plan.column_parts <= most_column_parts;
         plan.column_parts = next(plan.column_parts)) {
      for (plan.row_parts = 1; plan.row_parts <= row_panels; plan.row_parts = next(plan.row_parts)) {
        const double time = estimated_time(work, plan);
        if (time < best_time) {
          best = plan;
          best_time = time;
        }
        if (plan.tasks_per_matrix() >= enough) break;
      }
    }
  }
  best.workers = static_cast<int>(std::min<Index>(best.workers, shape.batch() * best.tasks_per_matrix()));
  return best;
}

}  // namespace imbrex::tile::cpu
