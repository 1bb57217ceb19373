// Multiplies in float32.
//
// A job is a part of C. For each block of K, its worker packs a block of B into its own L2 and
// streams the rows of A past it, a step at a time. A is packed only if its rows are not adjacent elements.
// Jobs share nothing, so there is no barrier. A worker with no job left joins in the steps of another's.
#pragma once

#include <thread>

#include "imbrex/tile/cpu/gemm/pack.h"
#include "imbrex/tile/cpu/gemm/pack_quantized.h"
#include "imbrex/tile/cpu/gemm/plan.h"
#include "imbrex/tile/cpu/gemm/skinny.h"
#include "imbrex/tile/cpu/gemm/swapped.h"

namespace imbrex::tile::cpu {

class GemmSchedule {
 public:
  GemmSchedule(const Context& context, const Epilogue& epilogue, const GemmWork& work)
      : context_(context),
        epilogue_(epilogue),
        work_(work),
        shape_(work.result.shape),
        plan_(plan_gemm(work, context)),
        jobs_(shape_.batch() * plan_.jobs_per_matrix()),
        step_rows_(rows_in_a_step(work)),
        row_steps_(ceil_div(plan_.most_rows(shape_), step_rows_)),
        job_blocks_(plan_.job_blocks) {}

  void run() {
    Temporaries temporaries(context_);
    const Index b_floats = PanelsOfB{nullptr, plan_.block_k}.floats(plan_.most_columns(shape_));
    const Index a_floats = round_up(PanelsOfA{nullptr, plan_.block_k}.floats(step_rows_), line_floats);
    const WorkerScratch scratch(temporaries, plan_.workers,
                                b_floats + a_floats + round_up(step_rows_, line_floats) * plan_.block_k);
    auto* workers = temporaries.take<Worker>(plan_.workers);
    for (int i = 0; i < plan_.workers; ++i)
      new (workers + i) Worker{scratch[i], scratch[i] + b_floats, scratch[i] + b_floats + a_floats};
    if (job_blocks_ > 1) {
      blocks_done_ = temporaries.take<std::atomic<Index>>(jobs_ * row_steps_);
      for (Index i = 0; i < jobs_ * row_steps_; ++i) new (blocks_done_ + i) std::atomic<Index>(0);
    }
    if (plan_.splits_k()) {
      partials_ = temporaries.take<float>(plan_.k_parts() * shape_.elements());
      partial_sums_ = temporaries.take<float>(plan_.k_parts() * sum_count());
    }
    const Index steps = job_blocks_ * row_steps_;
    // A thief must pack the block of B again, which takes about as long as a step.
    TaskOrder order;
    order.run_length = job_blocks_ > 1 ? steps : 1;
    order.fewest_to_steal = 3;
    for_each_task(
        context_, jobs_ * steps, plan_.workers, [&](Index step, int worker) { run_step(step, workers[worker]); },
        order);
    if (plan_.splits_k()) add_partials();
  }

 private:
  // A step takes whole cache lines of a transposed A. Otherwise it takes few rows, since rows with a long stride crowd
  // into few sets of L2.
  static Index rows_in_a_step(const GemmWork& work) { return Index{work.a.column_stride() == 1 ? 3 : 8} * micro_rows; }

  // One job's operands for one block of K.
  struct Block {
    Index entry, first_row, rows, first_column, columns, first_k, size_k;
    AnyMatrix a, b;
    Matrix<const float> bias_or_c;
    Matrix<float> c;
    float* sums;
    bool continues, finishes;
  };

  struct alignas(64) Worker {
    float *packed_b, *packed_a, *converted_a;
    Index number = -1;  // It says which block of B is packed.
    Block block{}, next{};
  };

  // Returns a block with no rows past the last job, and past the end of K in a short last run.
  Block block(Index number) const {
    if (number == jobs_ * job_blocks_) return {};
    const auto next_digit = [&](Index base) { return std::exchange(number, number / base) % base; };
    const auto next_range = [&](Index size, Index unit, Index parts) {
      const Index part = next_digit(parts), units = ceil_div(size, unit), first = share(units, parts, part) * unit;
      return Pair<Index>{first, std::min(size, share(units, parts, part + 1) * unit) - first};
    };
    const Index within_job = next_digit(job_blocks_);
    const auto [column, columns] = next_range(shape_.columns(), panel_columns, plan_.column_parts);
    const auto [row, rows] = next_range(shape_.rows(), micro_rows, plan_.row_parts);
    const Index part = next_digit(plan_.k_parts()), entry = number,
                k = (part * job_blocks_ + within_job) * plan_.block_k;
    if (k >= plan_.k_blocks * plan_.block_k) return {};

    Block block{entry, row, rows, column, columns, k,     std::min(plan_.block_k, work_.size_k - k),
                {},    {},  {},   {},     nullptr, false, false};
    block.continues = within_job > 0;
    block.finishes = !plan_.splits_k() && within_job + 1 == job_blocks_;
    block.a = work_.a.any_matrix(shape_, entry).from(row, k);
    block.b = work_.b.any_matrix(shape_, entry).from(k, column);
    block.c =
        (plan_.splits_k() ? partial(part) : work_.result.operands[0].matrix<float>(shape_, entry)).from(row, column);
    if (block.continues) {
      block.bias_or_c = block.c;
    } else if (part == 0) {
      block.bias_or_c = work_.bias_or_c.matrix<const float>(shape_, entry).from(row, column);
    }
    if (work_.bias_gradient != nullptr && (work_.sums_b ? row : column) == 0) {
      block.sums =
          (plan_.splits_k() ? partial_sums_ + part * sum_count() : work_.bias_gradient) + (work_.sums_b ? column : row);
    }
    return block;
  }

  Matrix<float> partial(Index part) const { return {partials_ + part * shape_.elements(), shape_.columns(), 1}; }
  Index sum_count() const { return work_.sums_b ? shape_.columns() : shape_.rows(); }

  void pack_b(const Block& block, float* memory) const {  // NOLINT(readability-non-const-parameter)
    const PanelsOfB packed{memory, block.size_k};
    if (work_.quantized_b == nullptr) return pack(block.b, block.columns, packed);
    const Span columns{block.first_column, block.columns};
    work_.transposes_quantized_b ? pack_quantized_rows(*work_.quantized_b, columns, block.first_k, packed)
                                 : pack_quantized_columns(*work_.quantized_b, block.first_k, columns, packed);
  }

  void run_step(Index step, Worker& worker) const {
    const Index number = step / row_steps_, row_step = step % row_steps_;
    if (worker.number != number) {
      worker.block = block(number);
      worker.next = block(number + 1);
      worker.number = number;
      pack_b(worker.block, worker.packed_b);
    }
    if (job_blocks_ == 1) return multiply_rows(worker, row_step * step_rows_);
    // Steps are handed out in order, so whoever has these rows of the block before is already at work.
    std::atomic<Index>& done = blocks_done_[number / job_blocks_ * row_steps_ + row_step];
    while (done.load(std::memory_order_acquire) != number % job_blocks_) std::this_thread::yield();
    multiply_rows(worker, row_step * step_rows_);
    done.fetch_add(1, std::memory_order_release);
  }

  // Fetches the next step's A and C, and over the last few steps of a block, the next block of B.
  Prefetcher prefetcher_from(const Worker& worker, Index first_row) const {
    constexpr Index rows_that_fetch_b = 192;
    Prefetcher prefetcher;
    const Index slices = ceil_div(std::min(worker.block.rows, rows_that_fetch_b), step_rows_);
    const Index slice = slices - ceil_div(worker.block.rows - first_row, step_rows_);
    if (slice >= 0 && worker.next.rows > 0 && work_.quantized_b == nullptr) {
      const Index k = share(worker.next.size_k, slices, slice), end = share(worker.next.size_k, slices, slice + 1);
      prefetcher.add(worker.next.b.from(k, 0), end - k, worker.next.columns);
    }
    const bool same_block = first_row + step_rows_ < worker.block.rows;
    const Block& block = same_block ? worker.block : worker.next;
    const Index row = same_block ? first_row + step_rows_ : 0, rows = std::min(step_rows_, block.rows - row);
    prefetcher.add(any(block.c.from(row, 0)), rows, block.columns);
    prefetcher.add(block.a.from(row, 0), rows, block.size_k);
    if (const Block& now = worker.block; now.finishes) {  // for this step, and first
      epilogue_.look_ahead(prefetcher, now.entry,
                           {now.first_row + first_row, std::min(step_rows_, now.rows - first_row)},
                           {now.first_column, now.columns});
    }
    return prefetcher;
  }

  void multiply_rows(const Worker& worker, Index first_row) const {
    const Block& block = worker.block;
    const Index rows = std::min(step_rows_, block.rows - first_row);
    if (rows <= 0) return;
    const PanelsOfA packed_a{worker.packed_a, block.size_k};
    const PanelsOfB packed_b{worker.packed_b, block.size_k};
    const Matrix<const float> a = as_floats(block.a.from(first_row, 0), rows, block.size_k, worker.converted_a);
    const bool sums_a = block.sums != nullptr && !work_.sums_b;
    const bool packs_a = sums_a || (a.column_stride != 1 && block.columns > panel_columns);  // or it is read once
    if (packs_a) pack(a, rows, packed_a);
    if (sums_a) packed_a.sum(rows, block.sums + first_row, block.continues);
    if (block.sums != nullptr && work_.sums_b && first_row == 0)
      packed_b.sum(block.columns, block.sums, block.continues);

    const auto across = packs_a                ? multiply_across<Known<1, micro_rows, panel_columns>>
                        : a.column_stride == 1 ? multiply_across<Known<0, 1, panel_columns>>
                                               : multiply_across<NothingKnown>;
    Prefetcher prefetcher = prefetcher_from(worker, first_row);
    for (Index row = first_row; row < first_row + rows; row += micro_rows) {
      const Index tile_rows = std::min<Index>(micro_rows, block.rows - row);
      const Span columns =
          wanted_columns(work_, {block.first_row + row, tile_rows}, {block.first_column, block.columns}, panel_columns);
      if (columns.count == 0) continue;
      const auto panel =
          packs_a ? Matrix<const float>{packed_a.panel(row - first_row), 1, micro_rows} : a.from(row - first_row, 0);
      across(
          {panel, {packed_b.data, panel_columns, 1}, block.c.from(row, 0), block.size_k, block.bias_or_c.from(row, 0)},
          tile_rows, columns.count, packed_b.stride(), prefetcher);
      if (block.finishes)
        epilogue_(block.entry, {block.first_row + row, tile_rows}, {block.first_column, block.columns});
    }
  }

  // Adds the parts of K in order, as one job would have added its blocks.
  void add_partials() const {
    const auto add = [&](float* total, const float* terms, Index stride, Index count) {
      for_each_cursor(0, count, [&](auto at) {
        Floats sum = at.load(terms);
        for (Index part = 1; part < plan_.k_parts(); ++part) sum = sum + at.load(terms + part * stride);
        at.store(total, sum);
      });
    };
    const Matrix<float> c = work_.result.operands[0].matrix<float>(shape_, 0);
    const int workers = workers_for(context_, shape_.rows(), plan_.k_parts() * shape_.elements());
    for_each_task(context_, shape_.rows(), workers, [&](Index row, int /*worker*/) {
      add(c.at(row, 0), partial(0).at(row, 0), shape_.elements(), shape_.columns());
      epilogue_(0, {row, 1}, {0, shape_.columns()});
    });
    if (work_.bias_gradient != nullptr) add(work_.bias_gradient, partial_sums_, sum_count(), sum_count());
  }

  const Context& context_;
  const Epilogue& epilogue_;
  const GemmWork& work_;
  const Shape& shape_;
  GemmPlan plan_;
  Index jobs_, step_rows_, row_steps_, job_blocks_;
  std::atomic<Index>* blocks_done_ = nullptr;  // for each step of each job
  float *partials_ = nullptr, *partial_sums_ = nullptr;
};

inline void float_gemm(const Context& context, const Epilogue& epilogue, const GemmWork& work) {
  if (work.quantized_b == nullptr && is_skinny(work)) return skinny_gemm(context, epilogue, work);
  if (SwappedGemm::suits(context, work)) return SwappedGemm(epilogue, work).run(context);
  GemmSchedule(context, epilogue, work).run();
}

}  // namespace imbrex::tile::cpu
