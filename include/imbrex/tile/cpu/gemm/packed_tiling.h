// Cuts a product of packed operands into tasks. No result depends on the cut.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/gemm/plan.h"

namespace imbrex::tile::cpu {

// A task takes some rows past some columns, in one or more runs of blocks along K. Tasks that follow each other have
// the same columns, down to the end of a band of rows. There is one band, or one for each worker.
class PackedTiling {
 public:
  PackedTiling(const Context& context, NumberFormat format, const PackedMatrix& a, const PackedMatrix& b)
      : a_(a),
        b_(b),
        workers_(workers_for(context, context.threads.count, a.source.lines * b.source.lines * a.size_k / 32)) {
    // A panel's run of blocks stays in L1, and a task's C in L2 from one run to the next.
    constexpr Index most_a_bytes = 26 << 10, most_rows = 384;
    Index most_blocks = most_a_bytes / a.block_bytes;
    if (format != NumberFormat::int8)  // B's blocks are twice as large, and L2 has to hold several panels
      most_blocks = std::clamp<Index>(most_blocks, 2, format == NumberFormat::bfloat16 ? 4 : 2);
    run_ = ceil_div(a.blocks, ceil_div(a.blocks, most_blocks));
    // L2 holds the part of B that is in use, and the next one, which is being fetched.
    const Index widest = std::max<Index>(1, packed_block_bytes() / 2 / (run_ * b.block_bytes));
    const Index row_panels = ceil_div(a.source.lines, a.panel_lines);
    const Index column_panels = ceil_div(b.source.lines, b.panel_lines);
    const Index wanted = workers_ == 1 ? 1 : Index{4} * workers_;
    across_ = std::max(ceil_div(column_panels, widest), std::min(column_panels, ceil_div(wanted, row_panels)));
    down_ = std::max(ceil_div(a.source.lines, most_rows), ceil_div(wanted, across_));
    while (tasks() % workers_ != 0 && tasks() < 4 * wanted) ++down_;  // A few tasks should divide evenly.
    down_ = band_ = std::min(down_, row_panels);
    if (pays_to_own_rows()) {
      band_ = std::min(ceil_div(down_, workers_), row_panels / workers_);
      down_ = band_ * workers_;
    }
  }

  int workers() const { return workers_; }
  Index tasks() const { return across_ * down_; }
  Index runs() const { return ceil_div(a_.blocks, run_); }

  Span rows(Index task) const {
    return part(a_.source.lines, a_.panel_lines, down_, task / (band_ * across_) * band_ + task % band_);
  }
  Span columns(Index task) const { return part(b_.source.lines, b_.panel_lines, across_, task / band_ % across_); }
  Span blocks(Index run) const { return {run * run_, std::min(run_, a_.blocks - run * run_)}; }

  // Returns a task's share of some other work.
  Span share_of(Index count, Index task) const { return part(count, 1, tasks(), task); }

  // Describes a part of B: a row of words for each panel.
  struct Words {
    AnyMatrix matrix;
    Index panels = 0, length = 0;
  };

  // Returns the part of B that follows this one on its thread, or nothing if that is the same.
  Words b_after(Index task, Index run) const {
    if (++run == runs()) run = 0, ++task;
    if (task == tasks() || (runs() == 1 && (across_ == 1 || task % band_ != 0))) return {};
    constexpr Index word = sizeof(float);
    return {{b_.at(columns(task).first, blocks(run).first), b_.panel_bytes() / word, 1},
            ceil_div(columns(task).count, b_.panel_lines),
            blocks(run).count * b_.block_bytes / word};
  }

 private:
  // Says whether each worker should take all the columns of its own rows. It then reads all of B, but finds its rows of
  // A in its own caches, and leaves those of C there for the next operator, which is shared out by rows too.
  bool pays_to_own_rows() const {
    constexpr Index fewest_rows = 192;  // So many hide the time that it takes to fetch a part of B.
    const Index rows = a_.source.lines, columns = b_.source.lines;
    return rows >= fewest_rows * workers_ && a_.size_k * columns <= rows * (a_.size_k + 4 * columns / workers_);
  }

  static Span part(Index size, Index unit, Index parts, Index number) {
    const Index units = ceil_div(size, unit), first = share(units, parts, number) * unit;
    return {first, std::min(size, share(units, parts, number + 1) * unit) - first};
  }

  const PackedMatrix &a_, &b_;
  int workers_;
  Index run_, across_, down_;
  Index band_;  // A band is so many parts high.
};

}  // namespace imbrex::tile::cpu
