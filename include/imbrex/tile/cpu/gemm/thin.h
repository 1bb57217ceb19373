// Spreads the thin products of low-rank adapters over the threads, in one parallel region.
//
// A task computes whole elements, each in an order that the shapes fix, so the tasks' sizes may follow the threads.
#pragma once

#include "imbrex/tile/cpu/gemm/thin_columns.h"
#include "imbrex/tile/cpu/gemm/thin_rows.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

// Calls visit(lines, unit, most lines, run) for each job. `run(span, scratch)` computes a span of its lines, and
// a task takes a multiple of `unit` of them.
template <class Visit>
void for_each_thin_job(const ThinWork& work, Visit visit) {
  for (const auto& pass : work.row_passes) {
    visit(pass.rows, thin_rows::step_rows, 16 * thin_rows::step_rows,
          [&](Span rows, float* scratch) { thin_rows::multiply(pass, rows, scratch); });
  }
  for (const auto& pass : work.column_passes) {
    visit(pass.columns, thin_columns::step_columns, thin_columns::most_task_columns,
          [&](Span columns, float* scratch) { thin_columns::multiply(pass, columns, scratch); });
  }
  for (const ThinCopy& copy : work.copies) {
    visit(copy.columns, 16 * line_floats, 64 * line_floats, [&](Span columns, float* /*scratch*/) {
      stage(copy.from.from(0, columns.first), copy.rows, columns.count, copy.to.at(0, columns.first),
            copy.to.row_stride);
    });
  }
}

inline void thin_products(const Context& context, const ThinWork& work) {
  Index elements = 0, scratch_floats = thin_rows::scratch_floats;
  for (const auto& pass : work.row_passes) elements += pass.rows * pass.columns * Index(pass.products.size());
  for (const ThinCopy& copy : work.copies) elements += copy.rows * copy.columns;
  for (const auto& pass : work.column_passes) {
    elements += pass.rows * pass.columns * Index(pass.products.size());
    scratch_floats = std::max(scratch_floats, thin_columns::scratch_floats(pass));
  }
  const int workers = workers_for(context, context.threads.count, elements);
  const Index wanted = workers == 1 ? 1 : Index{4} * workers;  // So many tasks let the workers end together.
  const auto task_lines = [&](Index lines, Index unit, Index most) {
    return std::clamp(lines / wanted / unit * unit, unit, most);
  };
  Index tasks = 0;
  for_each_thin_job(work, [&](Index lines, Index unit, Index most, auto /*run*/) {
    tasks += ceil_div(lines, task_lines(lines, unit, most));
  });

  Temporaries temporaries(context);
  const WorkerScratch scratch(temporaries, workers, scratch_floats);
  for_each_task(context, tasks, workers, [&](Index task, int worker) {
    for_each_thin_job(work, [&](Index lines, Index unit, Index most, auto run) {
      const Index size = task_lines(lines, unit, most), first = task * size;
      if (first >= 0 && first < lines) run(Span{first, std::min(size, lines - first)}, scratch[worker]);
      task -= ceil_div(lines, size);
    });
  });
}

}  // namespace imbrex::tile::cpu
