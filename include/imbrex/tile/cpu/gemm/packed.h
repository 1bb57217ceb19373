// The driver of products whose operands are rounded and packed whole, for any micro-kernel record.
//
// They are packed whole because the guard has to see all of them. A task then takes some rows past a block of B that
// fits L2. An element is the sum, in order, of one exact or rounded total for each block of K.
#pragma once

#include <numeric>

#include "imbrex/tile/cpu/gemm/centring.h"
#include "imbrex/tile/cpu/gemm/epilogue.h"
#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/gemm/pack.h"
#include "imbrex/tile/cpu/gemm/packed_tiling.h"

namespace imbrex::tile::cpu {

inline Pair<Operand> operands_of(const GemmWork& work) {
  const Shape& shape = work.result.shape;
  return {{work.a.any_matrix(shape, 0).transposed(), shape.rows()}, {work.b.any_matrix(shape, 0), shape.columns()}};
}

// Returns the view of a matrix of floats whose rows are adjacent elements.
inline View view_of_rows(float* data, Index row_stride) {
  View view{data};
  view.strides[row_axis] = row_stride, view.strides[column_axis] = 1;
  return view;
}

// The memory of a packed operand: its blocks, and then their flags.
struct PackedLayout {
  PackedLayout(const MicroKernel& kernel, const Packing& packing, Index lines, Index size_k)
      : packing(packing),
        block_k(kernel.block_k(size_k)),
        blocks(ceil_div(size_k, block_k)),
        stride(round_up(lines, packing.group_lines)),
        flags(stride / packing.panel_lines * blocks) {}

  Index bytes() const { return flags * packing.block_bytes(block_k) + round_up(flags, 64); }

  const Packing& packing;
  Index block_k, blocks, stride, flags;
};

// Describes an operand that lies in `memory`, with no room for statistics.
inline PackedMatrix packed_view(const PackedLayout& layout, Operand source, Index size_k, char* memory) {
  PackedMatrix packed{};
  packed.source = source;
  packed.size_k = size_k, packed.block_k = layout.block_k, packed.blocks = layout.blocks;
  packed.panel_lines = layout.packing.panel_lines, packed.block_bytes = layout.packing.block_bytes(layout.block_k);
  packed.data = memory;
  packed.in_float = reinterpret_cast<std::uint8_t*>(memory + layout.flags * packed.block_bytes);
  packed.stride = layout.stride;
  return packed;
}

// Lays out an operand that is to be packed into `memory`, or into the temporaries if that is null.
inline PackedMatrix packed_matrix(Temporaries& temporaries, const PackedLayout& layout, Operand source, Index size_k,
                                  Scaling scaling, bool sums, char* memory = nullptr) {
  if (memory == nullptr) memory = temporaries.take<char>(layout.bytes());
  PackedMatrix packed = packed_view(layout, source, size_k, memory);
  const Index each = layout.blocks * layout.stride;
  auto* floats = temporaries.take<float>(4 * each);
  packed.scaling = scaling;
  packed.squares = floats, packed.steps = floats + each, packed.signal = floats + 2 * each;
  packed.sums = sums ? floats + 3 * each : nullptr;
  return packed;
}

// Returns the floats that one task of packing needs.
inline Index packing_scratch(Index group_lines) { return scale_k * (group_lines + 2 * line_floats); }

struct PackJob {
  const Packing* packing;  // or null, for no job
  const PackedMatrix* packed;
  Index pieces = 1;  // Each of the packing's groups of lines is cut into so many, if it can be.

  // A task takes whole panels and whole vectors.
  Index task_lines() const {
    const Index unit = std::lcm(packing->panel_lines, Index{width});
    return std::min(packing->group_lines, round_up(ceil_div(packing->group_lines, pieces), unit));
  }

  Index groups() const { return ceil_div(packed->source.lines, task_lines()); }
  Index tasks() const { return packing == nullptr ? 0 : groups() * packed->blocks; }

  // Tasks follow the order of the operand's memory. Past the last, a task has no lines.
  PackTask task(Index number) const {
    if (number >= tasks()) return {};
    const bool lines_first = packed->source.has_adjacent_lines();
    const Index line = (lines_first ? number % groups() : number / packed->blocks) * task_lines();
    return {{line, std::min(task_lines(), packed->source.lines - line)},
            lines_first ? number / groups() : number % packed->blocks};
  }
};

inline void pack_operands(const Context& context, PackJob first, PackJob second = {}) {
  Index elements = 0, most_lines = 0;
  for (const PackJob& job : {first, second}) {
    if (job.packing == nullptr) continue;
    elements += job.packed->source.lines * job.packed->size_k;
    most_lines = std::max(most_lines, job.packing->group_lines);
    job.packed->clear_flags();
  }
  Temporaries temporaries(context);
  // Long groups read memory best, so they are cut only if a team would have fewer than two tasks for each worker.
  const Index team = workers_for(context, context.threads.count, elements), whole = first.tasks() + second.tasks();
  if (team > 1) first.pieces = second.pieces = std::min<Index>(ceil_div(2 * team, whole), 6);
  const Index first_tasks = first.tasks(), tasks = first_tasks + second.tasks();
  const int workers = workers_for(context, tasks, elements);
  const WorkerScratch scratch(temporaries, workers, packing_scratch(most_lines));
  for_each_task(context, tasks, workers, [&](Index number, int worker) {
    const PackJob& job = number < first_tasks ? first : second;
    const Index own = number < first_tasks ? number : number - first_tasks;
    job.packing->pack(*job.packed, job.task(own), job.task(own + 1), scratch[worker]);
  });
}

class PackedGemm {
 public:
  PackedGemm(const Context& context, const Epilogue& epilogue, const GemmWork& work, const MicroKernel& kernel,
             const PackedMatrix& a, const PackedMatrix& b, const FloatParts* float_parts = nullptr)
      : context_(context), epilogue_(epilogue), work_(work), kernel_(kernel), a_(a), b_(b), float_parts_(float_parts) {}

  // Returns the checksum of `checked`, which it reads as it goes, if that is given.
  std::uint64_t run(const CheckedBytes* checked = nullptr) const {
    const PackedTiling tiling(context_, kernel_.format, a_, b_);
    Temporaries temporaries(context_);
    const WorkerScratch scratch(temporaries, tiling.workers(), edge_floats() + 2 * scale_k * edge_stride());
    const CheckedBytes bytes = checked != nullptr ? *checked : CheckedBytes(nullptr, 0);
    std::atomic<std::uint64_t> checksum = 0;
    for_each_task(context_, tiling.tasks(), tiling.workers(), [&](Index task, int worker) {
      const Span rows = tiling.rows(task), columns = tiling.columns(task);
      const Index panels = tiling.runs() * ceil_div(rows.count, a_.panel_lines);
      ChecksumInSlices slices(bytes, tiling.share_of(bytes.pieces(), task), panels);
      if (kernel_.enter != nullptr) kernel_.enter();
      for (Index run = 0; run < tiling.runs(); ++run)
        multiply_part(rows, columns, tiling.blocks(run), tiling.b_after(task, run), slices, scratch[worker]);
      if (kernel_.leave != nullptr) kernel_.leave();
      checksum.fetch_add(slices.total(), std::memory_order_relaxed);
    });
    if (work_.bias_gradient != nullptr) add_sums(work_.sums_b ? b_ : a_);
    return checksum;
  }

 private:
  Index edge_stride() const { return round_up(std::max(a_.panel_lines, b_.panel_lines), line_floats); }
  Index edge_floats() const { return a_.panel_lines * edge_stride(); }

  static bool is_flagged(const PackedMatrix& side, Span lines, Span blocks) {
    for (Index line = lines.first; line < lines.end(); line += side.panel_lines) {
      const std::uint8_t* flags = &side.flag(line, blocks.first);
      if (std::find(flags, flags + blocks.count, 1) != flags + blocks.count) return true;
    }
    return false;
  }

  PanelProduct product_at(Index row, Index column, Index tiles, Span blocks) const {
    const Shape& shape = work_.result.shape;
    const Matrix<float> c = work_.result.operands[0].matrix<float>(shape, 0).from(row, column);
    const Index size_k = std::min(blocks.count * a_.block_k, work_.size_k - blocks.first * a_.block_k);
    return {a_.at(row, blocks.first),
            b_.at(column, blocks.first),
            b_.panel_bytes(),
            tiles,
            size_k,
            a_.block_k,
            c,
            blocks.first > 0 ? c : work_.bias_or_c.matrix<const float>(shape, 0).from(row, column),
            a_.source.lines - row};
  }

  void multiply_part(Span rows, Span all_columns, Span blocks, const PackedTiling::Words& next_b,
                     ChecksumInSlices& slices, float* scratch) const {
    const Index tile_rows = a_.panel_lines, tile_columns = b_.panel_lines;
    const bool finishes = blocks.end() == a_.blocks, b_is_flagged = is_flagged(b_, all_columns, blocks);
    const Index b_slice = round_up(ceil_div(next_b.length, ceil_div(rows.count, tile_rows)), line_floats);
    Index b_fetched = 0;
    for (Index row = rows.first; row < rows.end(); row += tile_rows) {
      const Span panel{row, std::min(tile_rows, rows.end() - row)};
      const Span columns = wanted_columns(work_, panel, all_columns, tile_columns);
      if (columns.count == 0) continue;
      Prefetcher prefetcher;
      slices.look_ahead(prefetcher);
      if (const Index words = std::min(b_slice, next_b.length - b_fetched); words > 0)
        prefetcher.add(next_b.matrix.from(0, std::exchange(b_fetched, b_fetched + words)), next_b.panels, words);
      if (const Index ahead = std::min(tile_rows, a_.source.lines - panel.end()); ahead > 0) {
        const PanelProduct next = product_at(panel.end(), columns.first, 0, blocks);
        prefetcher.add(any(next.c), ahead, columns.count);
        prefetcher.add_bytes(next.a, blocks.count * a_.block_bytes);
      }
      if (finishes) epilogue_.look_ahead(prefetcher, 0, panel, columns);
      const bool is_plain = !b_is_flagged && !is_flagged(a_, panel, blocks);
      const Index plain_tiles = is_plain ? columns.count / tile_columns : 0;
      kernel_.multiply(product_at(row, columns.first, plain_tiles, blocks), prefetcher);
      for (Index column = columns.first + plain_tiles * tile_columns; column < columns.end(); column += tile_columns)
        multiply_edge_tile(panel, {column, std::min(tile_columns, columns.end() - column)}, blocks, scratch,
                           prefetcher);
      if (finishes) finish(panel, columns);
      slices.read_slice();
    }
  }

  void finish(Span rows, Span columns) const {
    const Matrix<float> c = work_.result.operands[0].matrix<float>(work_.result.shape, 0);
    if (b_.source.centre != nullptr) add_centre(a_, b_.source, rows, columns, c);
    if (float_parts_ != nullptr) float_parts_->write(c, rows, columns);
    epilogue_(0, rows, columns);
  }

  // Multiplies a tile that lacks columns, or may have a flagged block.
  void multiply_edge_tile(Span rows, Span columns, Span blocks, float* scratch, Prefetcher& prefetcher) const {
    const Index stride = edge_stride();
    const Matrix<float> tile{scratch, stride, 1};
    float* staged_b = scratch + edge_floats();
    const PanelProduct whole = product_at(rows.first, columns.first, 1, blocks);
    std::fill_n(tile.data, edge_floats(), 0.F);
    if (whole.bias_or_c.data != nullptr) stage(whole.bias_or_c, rows.count, columns.count, tile.data, stride);
    for (Index block = blocks.first; block < blocks.end(); ++block) {
      const Index k = block * a_.block_k, size_k = a_.k_of(block);
      if (a_.flag(rows.first, block) == 0 && b_.flag(columns.first, block) == 0) {
        kernel_.multiply(
            {a_.at(rows.first, block), b_.at(columns.first, block), 0, 1, size_k, a_.block_k, tile, tile, rows.count},
            prefetcher);
        continue;
      }
      stage(b_.source.matrix.from(k, columns.first), size_k, columns.count, staged_b, stride);
      if (const Operand& b = b_.source; b.centre != nullptr) {
        const bool by_column = b.has_adjacent_lines();
        subtract_centre({staged_b, stride, 1}, size_k, columns.count, b.centre + (by_column ? columns.first : k),
                        by_column);
      }
      const auto a =
          as_floats(a_.source.matrix.from(k, rows.first).transposed(), rows.count, size_k, staged_b + scale_k * stride);
      multiply({a, {staged_b, stride, 1}, tile, size_k, tile}, rows.count, columns.count, prefetcher);
    }
    unstage(tile.data, stride, rows.count, columns.count, whole.c);
  }

  void add_sums(const PackedMatrix& side) const {
    for_each_span(context_, side.source.lines, 16 * line_floats, side.blocks, [&](Span lines) {
      for_each_cursor(lines.first, lines.end(), [&](auto at) {
        Floats total = at.load(side.sums);
        for (Index block = 1; block < side.blocks; ++block) total = total + at.load(side.sums + block * side.stride);
        at.store(work_.bias_gradient, total);
      });
    });
  }

  const Context& context_;
  const Epilogue& epilogue_;
  const GemmWork& work_;
  const MicroKernel& kernel_;
  const PackedMatrix &a_, &b_;
  const FloatParts* float_parts_;
};

}  // namespace imbrex::tile::cpu
