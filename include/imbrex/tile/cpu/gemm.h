// The `gemm` schedule. A task packs a block of B into its own L2, and streams its rows of A past it.
// Tasks share nothing, so there is no barrier. A is packed only if its rows are not adjacent elements.
#pragma once

#include "imbrex/tile/cpu/gemm_plan.h"
#include "imbrex/tile/cpu/map.h"
#include "imbrex/tile/cpu/pack.h"

namespace imbrex::tile::cpu {

class GemmSchedule {
 public:
  // `epilogue` may be null.
  GemmSchedule(const Context& context, const TileFunction* epilogue, const GemmWork& work)
      : context_(context),
        epilogue_(epilogue),
        work_(work),
        shape_(work.result.shape),
        plan_(plan_gemm(work, context)) {}

  void run() {
    const Index most_columns = ceil_div(ceil_div(shape_.columns(), panel_columns), plan_.column_parts) * panel_columns;
    packed_b_floats_ = plan_.block_depth * most_columns;
    Temporaries temporaries(context_);
    const WorkerScratch scratch(temporaries, plan_.workers,
                                packed_b_floats_ + PackedA::floats(block_rows, plan_.block_depth));
    if (plan_.splits_depth) {
      partials_ = temporaries.take<float>(plan_.depth_blocks * shape_.elements());
      partial_sums_ = temporaries.take<float>(plan_.depth_blocks * sum_count());
    }
    for_each_task(context_, shape_.batch() * plan_.tasks_per_matrix(), plan_.workers,
                  [&](Index number, int worker) { run_task(task(number), scratch[worker]); });
    if (plan_.splits_depth) add_partials();
  }

 private:
  static constexpr Index block_rows = 8 * micro_rows;  // of A: whole cache lines of a transposed one

  struct Task {
    Index entry, first_row, rows, first_column, columns, first_block, end_block;
    Matrix<const float> a, b;
    Matrix<float> c;
    float *a_sums, *b_sums;
  };

  Task task(Index number) const {
    const auto next_digit = [&](Index base) { return std::exchange(number, number / base) % base; };
    const auto range = [&](Index size, Index unit, Index parts) {
      const Index part = next_digit(parts), units = ceil_div(size, unit), first = share(units, parts, part) * unit;
      return Pair<Index>{first, std::min(size, share(units, parts, part + 1) * unit) - first};
    };
    const auto [column, columns] = range(shape_.columns(), panel_columns, plan_.column_parts);
    const auto [row, rows] = range(shape_.rows(), micro_rows, plan_.row_parts);
    const Index block = next_digit(plan_.depth_parts()), entry = number;
    const Matrix<float> c = plan_.splits_depth ? partial(block) : work_.result.operands[0].matrix<float>(shape_, entry);
    float* sums = plan_.splits_depth ? partial_sums_ + block * sum_count() : work_.depth_sums;
    const bool sums_wanted = work_.depth_sums != nullptr && (work_.sums_b ? row : column) == 0;
    return {entry,
            row,
            rows,
            column,
            columns,
            block,
            plan_.splits_depth ? block + 1 : plan_.depth_blocks,
            work_.a.matrix<const float>(shape_, entry).from(row, 0),
            work_.b.matrix<const float>(shape_, entry).from(0, column),
            c.from(row, column),
            sums_wanted && !work_.sums_b ? sums + row : nullptr,
            sums_wanted && work_.sums_b ? sums + column : nullptr};
  }

  Matrix<float> partial(Index block) const { return {partials_ + block * shape_.elements(), shape_.columns(), 1}; }
  Index sum_count() const { return work_.sums_b ? shape_.columns() : shape_.rows(); }
  Index depth_of(Index block) const { return std::min(plan_.block_depth, work_.depth - block * plan_.block_depth); }

  void run_task(const Task& task, float* scratch) const {
    for (Index block = task.first_block; block < task.end_block; ++block) {
      const Matrix<const float> b = task.b.from(block * plan_.block_depth, 0);
      pack_b(b, depth_of(block), task.columns, scratch);
      if (task.b_sums != nullptr)
        sum_rows(b.transposed(), task.columns, depth_of(block), task.b_sums, block > task.first_block);
      for (Index row = 0; row < task.rows; row += block_rows) run_block(task, block, row, scratch);
    }
  }

  Lookahead next_block_of_a(const Task& task, Index block, Index row) const {
    row += block_rows;
    if (row >= task.rows) {
      row = 0;
      if (++block == task.end_block) return {};
    }
    return {task.a.from(row, block * plan_.block_depth), std::min(block_rows, task.rows - row), depth_of(block)};
  }

  void run_block(const Task& task, Index block, Index first_row, float* scratch) const {
    const Index rows = std::min(block_rows, task.rows - first_row), depth = depth_of(block);
    const Matrix<const float> a = task.a.from(first_row, block * plan_.block_depth);
    const bool packs_a = a.column_stride != 1, continues = block > task.first_block;
    const PackedA packed_a(a, packs_a ? rows : 0, packs_a ? depth : 0, scratch + packed_b_floats_);
    if (task.a_sums != nullptr) sum_rows(a, rows, depth, task.a_sums + first_row, continues);

    const bool accumulate = continues || (work_.accumulate && !plan_.splits_depth);
    const bool finishes = epilogue_ != nullptr && !plan_.splits_depth && block + 1 == task.end_block;
    Lookahead lookahead = next_block_of_a(task, block, first_row);
    for (Index row = 0; row < rows; row += micro_rows) {
      const Index tile_rows = std::min<Index>(micro_rows, rows - row);
      const Matrix<const float> panel = packs_a ? packed_a.panel(row) : a.from(row, 0);
      for (Index column = 0; column < task.columns; column += panel_columns) {
        const Index tile_columns = std::min(panel_columns, task.columns - column);
        const Matrix<float> c = task.c.from(first_row + row, column);
        for (Index i = 0; i < tile_rows; ++i) {
          for (Index j = 0; j < tile_columns; j += line_floats) prefetch(c.at(i, j));
        }
        multiply_tile({panel, {scratch + column * depth, panel_columns, 1}, c, depth, accumulate}, tile_rows,
                      tile_columns, lookahead);
      }
      if (finishes) finish(task.entry, task.first_row + first_row + row, task.first_column, tile_rows, task.columns);
    }
  }

  void finish(Index entry, Index row, Index column, Index rows, Index columns) const {
    TileOperand tile[max_operands];
    for (int i = 0; i < epilogue_->operands; ++i) {
      tile[i] = TileOperand::of(work_.result.operands[i], shape_, entry).from(row, column);
    }
    (*epilogue_)(tile, rows, columns);
  }

  // In the order in which one task would have added them.
  void add_partials() const {
    const auto add = [&](float* total, const float* terms, Index stride, Index count, bool accumulate) {
      for_each_cursor(0, count, [&](auto at) {
        Floats sum = accumulate ? at.load(total) + at.load(terms) : at.load(terms);
        for (Index block = 1; block < plan_.depth_blocks; ++block) sum = sum + at.load(terms + block * stride);
        at.store(total, sum);
      });
    };
    const Matrix<float> c = work_.result.operands[0].matrix<float>(shape_, 0);
    const int workers = workers_for(context_, shape_.rows(), plan_.depth_blocks * shape_.elements());
    for_each_task(context_, shape_.rows(), workers, [&](Index row, int /*worker*/) {
      add(c.at(row, 0), partial(0).at(row, 0), shape_.elements(), shape_.columns(), work_.accumulate);
      if (epilogue_ != nullptr) finish(0, row, 0, 1, shape_.columns());
    });
    if (work_.depth_sums != nullptr) add(work_.depth_sums, partial_sums_, sum_count(), sum_count(), false);
  }

  const Context& context_;
  const TileFunction* epilogue_;
  const GemmWork& work_;
  const Shape& shape_;
  GemmPlan plan_;
  Index packed_b_floats_ = 0;
  float* partials_ = nullptr;
  float* partial_sums_ = nullptr;
};

// The epilogue's operands have adjacent columns, and it may write the product's memory.
template <class Epilogue>
void gemm(const Context& context, const Epilogue& body, const GemmWork& work) {
  if constexpr (Epilogue::Operands::size == 0) {
    GemmSchedule(context, nullptr, work).run();
  } else {
    const TileFunction epilogue = tile_function(body, typename Epilogue::Operands{});
    GemmSchedule(context, &epilogue, work).run();
  }
}

}  // namespace imbrex::tile::cpu
