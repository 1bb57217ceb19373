// Products in pairs of 16-bit numbers: block-scaled int16 at Precision::high, and bfloat16 where there is a unit.
//
// Both operands are packed whole, because the guard has to see all of them. A task then takes some rows past a
// block of B that fits L2. An element is the sum, in order, of one exact or rounded total for each `scale_depth`.
#pragma once

#include <optional>

#include "imbrex/tile/cpu/epilogue.h"
#include "imbrex/tile/cpu/gemm_plan.h"
#include "imbrex/tile/cpu/guard.h"
#include "imbrex/tile/cpu/pack.h"

namespace imbrex::tile::cpu {

class PairSchedule {
 public:
  PairSchedule(const Context& context, const Epilogue& epilogue, const GemmWork& work, PairRow unit,
               const Balance* balance)
      : context_(context),
        epilogue_(epilogue),
        work_(work),
        unit_(unit),
        temporaries_(context),
        a_(temporaries_, factors_of(work).first, work.depth, balance, balance != nullptr ? balance->of_a() : nullptr,
           work.depth_sums != nullptr && !work.sums_b),
        b_(temporaries_, factors_of(work).second, work.depth, balance, balance != nullptr ? balance->of_b() : nullptr,
           work.depth_sums != nullptr && work.sums_b),
        rows_(a_.factor().lanes),
        columns_(b_.factor().lanes),
        blocks_(a_.rounding().blocks),
        workers_(workers_for(context, context.threads.count, rows_ * columns_ * work.depth / 32)),
        scratch_(temporaries_, workers_, scale_depth * (PackedA::group + panel_columns)) {}

  static Pair<Factor> factors_of(const GemmWork& work) {
    const Shape& shape = work.result.shape;
    return {{work.a.any_matrix(shape, 0).transposed(), shape.rows()}, {work.b.any_matrix(shape, 0), shape.columns()}};
  }

  void pack() const {
    for_each_task(context_, a_.tasks() + b_.tasks(), workers_, [&](Index task, int worker) {
      task < a_.tasks() ? a_.pack(task, scratch_[worker]) : b_.pack(task - a_.tasks(), scratch_[worker]);
    });
  }

  // Returns the share of the work that has to be done in float.
  double guard() const {
    cpu::guard(context_, a_.rounding(), b_.rounding());
    cpu::guard(context_, b_.rounding(), a_.rounding());
    return share_in_float(a_.rounding(), rows_, b_.rounding(), columns_);
  }

  void multiply() const {
    constexpr Index most_blocks = 2, most_panels = 64;  // a panel of A stays in L1, and a task's C in L2
    const Index run = ceil_div(blocks_, ceil_div(blocks_, most_blocks));
    const Index row_panels = ceil_div(rows_, micro_rows), column_panels = ceil_div(columns_, panel_columns);
    const Index widest = std::max<Index>(1, packed_block_bytes() / (run * Index{sizeof(PairBlock<panel_columns>)}));
    const Index wanted = workers_ == 1 ? 1 : Index{4} * workers_;
    const Index across =
        std::max(ceil_div(column_panels, widest), std::min(column_panels, ceil_div(wanted, row_panels)));
    Index down = std::max(ceil_div(row_panels, most_panels), ceil_div(wanted, across));
    while (across * down % workers_ != 0 && across * down < 4 * wanted) ++down;  // a few tasks should divide evenly
    down = std::min(down, row_panels);
    const auto part = [](Index size, Index unit, Index parts, Index number) {
      const Index units = ceil_div(size, unit), first = share(units, parts, number) * unit;
      return Span{first, std::min(size, share(units, parts, number + 1) * unit) - first};
    };
    for_each_task(context_, across * down, workers_, [&](Index task, int worker) {
      const Span rows = part(rows_, micro_rows, down, task % down),
                 columns = part(columns_, panel_columns, across, task / down);
      for (Index block = 0; block < blocks_; block += run)
        multiply_part(rows, columns, {block, std::min(run, blocks_ - block)}, scratch_[worker]);
    });
    if (work_.depth_sums != nullptr)
      work_.sums_b ? b_.sum_along_depth(work_.depth_sums) : a_.sum_along_depth(work_.depth_sums);
  }

 private:
  using PackedA = PackedPairs<micro_rows>;

  static bool is_flagged(const Rounding& side, Span lanes, Span blocks) {
    for (Index lane = lanes.first; lane < lanes.end(); lane += side.panel_lanes) {
      const std::uint8_t* flags = &side.flag(lane, blocks.first);
      if (std::find(flags, flags + blocks.count, 1) != flags + blocks.count) return true;
    }
    return false;
  }

  PairProduct product_at(Index row, Index column, Span blocks) const {
    const Shape& shape = work_.result.shape;
    const Matrix<float> c = work_.result.operands[0].matrix<float>(shape, 0).from(row, column);
    const Index depth = std::min(blocks.count * scale_depth, work_.depth - blocks.first * scale_depth);
    return {a_.at(row, blocks.first), b_.at(column, blocks.first), c, depth,
            blocks.first > 0 ? c : work_.addend.matrix<const float>(shape, 0).from(row, column)};
  }

  void multiply_part(Span rows, Span columns, Span blocks, float* scratch) const {
    const bool finishes = blocks.end() == blocks_, b_is_flagged = is_flagged(b_.rounding(), columns, blocks);
    for (Index row = rows.first; row < rows.end(); row += micro_rows) {
      const Span panel{row, std::min<Index>(micro_rows, rows.end() - row)};
      Lookahead lookahead;
      if (const Index ahead = std::min<Index>(micro_rows, rows_ - panel.end()); ahead > 0) {
        const PairProduct next = product_at(panel.end(), columns.first, blocks);
        lookahead.add(any(next.c), ahead, columns.count);
        lookahead.add(any({next.a->steps, 0, 1}), 1, blocks.count * Index{sizeof *next.a / sizeof(float)});
      }
      if (finishes) epilogue_.look_ahead(lookahead, 0, panel, columns);
      const bool is_plain = panel.count == micro_rows && !b_is_flagged && !is_flagged(a_.rounding(), panel, blocks);
      const Index plain_tiles = is_plain ? columns.count / panel_columns : 0;
      unit_(product_at(row, columns.first, blocks), plain_tiles, blocks_, lookahead);
      for (Index column = columns.first + plain_tiles * panel_columns; column < columns.end(); column += panel_columns)
        multiply_awkward_tile(panel, {column, std::min(panel_columns, columns.end() - column)}, blocks, scratch,
                              lookahead);
      if (finishes) epilogue_(0, panel, columns);
    }
  }

  // One that is not whole, or may have a flagged block.
  void multiply_awkward_tile(Span rows, Span columns, Span blocks, float* scratch, Lookahead& lookahead) const {
    alignas(64) float values[micro_rows * panel_columns] = {};
    const Matrix<float> tile{values, panel_columns, 1};
    const PairProduct whole = product_at(rows.first, columns.first, blocks);
    if (whole.addend.data != nullptr) stage(whole.addend, rows.count, columns.count, values, panel_columns);
    for (Index i = 0; i < blocks.count; ++i) {
      const Index block = blocks.first + i, k = block * scale_depth, depth = std::min(scale_depth, work_.depth - k);
      if (a_.rounding().flag(rows.first, block) == 0 && b_.rounding().flag(columns.first, block) == 0) {
        unit_({whole.a + i, whole.b + i, tile, depth, tile}, 1, 0, lookahead);
        continue;
      }
      stage(b_.factor().matrix.from(k, columns.first), depth, columns.count, scratch, panel_columns);
      const auto a = as_floats(a_.factor().matrix.from(k, rows.first).transposed(), rows.count, depth,
                               scratch + scale_depth * panel_columns);
      multiply_edge({a, {scratch, panel_columns, 1}, tile, depth, tile}, rows.count, columns.count, lookahead);
    }
    unstage(values, panel_columns, rows.count, columns.count, whole.c);
  }

  const Context& context_;
  const Epilogue& epilogue_;
  const GemmWork& work_;
  PairRow unit_;
  Temporaries temporaries_;
  PackedA a_;
  PackedPairs<panel_columns> b_;
  Index rows_, columns_, blocks_;
  int workers_;
  WorkerScratch scratch_;
};

// Returns the share that was done in float. If that is all, nothing has been done.
inline double multiply_in_int16(const Context& context, const Epilogue& epilogue, const GemmWork& work) {
  constexpr double most_in_float = 0.2;  // a flagged tile costs three others
  Temporaries temporaries(context);
  const Balance balance(context, temporaries, PairSchedule::factors_of(work), work.depth);
  if (!balance.is_usable()) return 1;
  const PairSchedule schedule(context, epilogue, work, int16_unit(), &balance);
  schedule.pack();
  const double in_float = schedule.guard();
  if (in_float > most_in_float) return 1;
  schedule.multiply();
  return in_float;
}

// Returns whether it computed the product.
inline bool multiply_in_pairs(const Context& context, const Epilogue& epilogue, const GemmWork& work) {
  const Shape& shape = work.result.shape;
  const auto [a, b] = PairSchedule::factors_of(work);
  const auto has_adjacent_elements = [](AnyMatrix matrix) {
    return matrix.row_stride == 1 || matrix.column_stride == 1;
  };
  // Packing an element costs what some sixty of its products save. Batches are attention's products, whose small
  // probabilities would all round to zero.
  const bool pays = shape.batch() == 1 && work.depth >= 64 && a.lanes * b.lanes >= 90 * (a.lanes + b.lanes);
  if (!pays || !has_adjacent_elements(a.matrix) || !has_adjacent_elements(b.matrix)) return false;

  if (work.a.format == Format::bfloat16 && work.b.format == Format::bfloat16 && bfloat16_unit() != nullptr) {
    const PairSchedule schedule(context, epilogue, work, bfloat16_unit(), nullptr);
    schedule.pack();
    schedule.multiply();
    return true;
  }
  if (context.precision == Precision::highest || int16_unit() == nullptr) return false;
  const double in_float = multiply_in_int16(context, epilogue, work);
  if (context.counts != nullptr) {
    const Index all = shape.elements() * work.depth, guarded = std::llround(in_float * static_cast<double>(all));
    context.counts->guarded += guarded;
    context.counts->narrow += all - guarded;
  }
  return in_float < 1;
}

}  // namespace imbrex::tile::cpu
