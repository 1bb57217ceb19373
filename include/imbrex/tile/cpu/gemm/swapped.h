// Multiplies some dozens of rows by a layer's weight in float32, without packing the weight.
//
// A weight lies with K adjacent, so packing it as B means transposing it, which takes as long as multiplying it by ten
// to twenty rows. This driver swaps the operands and computes the transpose of C. The micro-kernel then broadcasts the
// weight from where it lies, and only the small input and result are transposed. Every element is the same sum as in
// the general schedule, so the choice between the two changes no bit.
#pragma once

#include <numeric>

#include "imbrex/tile/cpu/gemm/epilogue.h"
#include "imbrex/tile/cpu/gemm/pack_quantized.h"
#include "imbrex/tile/cpu/gemm/plan.h"

namespace imbrex::tile::cpu {

class SwappedGemm {
 public:
  static bool suits(const Context& context, const GemmWork& work) {
    const Shape& shape = work.result.shape;
    const bool has_k_adjacent = work.quantized_b != nullptr ? work.transposes_quantized_b : work.b.row_stride() == 1;
    if (!has_k_adjacent || work.a.column_stride() != 1) return false;
    if (shape.batch() != 1 || work.bias_gradient != nullptr || work.size_k == 0) return false;
    const Index blocks = ceil_div(work.size_k, float_block_k(work.size_k));
    const bool has_enough_tasks = shape.columns() >= std::max(2, context.threads.count) * task_columns;
    return shape.rows() <= most_rows && has_enough_tasks && blocks_in_a_run(shape, blocks) == blocks;
  }

  SwappedGemm(const Epilogue& epilogue, const GemmWork& work)
      : epilogue_(epilogue),
        work_(work),
        shape_(work.result.shape),
        weight_(work.b.any_matrix(shape_, 0).transposed()),
        lanes_(round_up(shape_.rows(), width)),
        block_k_(float_block_k(work.size_k)),
        block_floats_(PanelsOfB{nullptr, block_k_}.floats(lanes_)) {}

  // Each worker packs the input for itself, so there is no barrier.
  void run(const Context& context) const {
    const Index tasks = ceil_div(shape_.columns(), task_columns);
    const Index input_floats = ceil_div(work_.size_k, block_k_) * block_floats_;
    const int workers = workers_for(context, tasks, shape_.columns() * work_.size_k);
    Temporaries temporaries(context);
    const WorkerScratch scratch(temporaries, workers,
                                input_floats + task_columns * lanes_ + micro_rows * widened_stride);
    auto* has_input = temporaries.take<bool>(workers);
    std::fill_n(has_input, workers, false);
    for_each_task(context, tasks, workers, [&](Index task, int worker) {
      float *input = scratch[worker], *sums = input + input_floats;
      if (!has_input[worker]) pack_input(input), has_input[worker] = true;
      multiply_columns(columns_from(task * task_columns), input, {sums, lanes_, 1}, sums + task_columns * lanes_);
    });
  }

 private:
  static constexpr Index most_rows = 128, task_columns = std::lcm(Index{micro_rows}, line_floats);

  static constexpr Index widened_stride = isa::gemm_k + 2 * QuantizedMatrix::block_size;

  // A whole tile has to fetch the weights of the next, since it may be the only one that reads its own.
  struct Strides : Known<0, 1, panel_columns> {
    static constexpr Index prefetches = ceil_div(Index{micro_rows} * isa::micro_unroll, line_floats);
  };

  Span columns_from(Index first) const { return {first, std::min(task_columns, shape_.columns() - first)}; }
  Index steps_from(Index k) const { return std::min(block_k_, work_.size_k - k); }
  PanelsOfB block_of(float* input, Index k) const { return {input + k / block_k_ * block_floats_, steps_from(k)}; }

  void pack_input(float* input) const {
    const AnyMatrix by_steps = work_.a.any_matrix(shape_, 0).transposed();
    for (Index k = 0; k < work_.size_k; k += block_k_) pack(by_steps.from(k, 0), shape_.rows(), block_of(input, k));
  }

  // Returns a prefetcher for the weights that follow those of this tile, in this task or in the next.
  Prefetcher prefetcher_after(Span columns, Index column, Index k) const {
    if (column += micro_rows; column >= columns.end()) {
      k += block_k_;
      column = k < work_.size_k ? columns.first : columns.end();
      k = k < work_.size_k ? k : 0;
    }
    Prefetcher prefetcher;
    if (const Index count = std::min<Index>(micro_rows, shape_.columns() - column);
        count > 0 && weight_.data != nullptr)
      prefetcher.add(weight_.from(column, k), count, steps_from(k));
    return prefetcher;
  }

  // Returns a tile's weights where they lie, or in `widened` if they have fewer bits than a float.
  Matrix<const float> weights_of(Span columns, Span steps, float* widened) const {
    if (work_.quantized_b == nullptr)
      return as_floats(weight_.from(columns.first, steps.first), columns.count, steps.count, widened);
    for (Index i = 0; i < columns.count; ++i)
      widen_columns(*work_.quantized_b, columns.first + i, steps, widened + i * widened_stride);
    return {widened + steps.first % QuantizedMatrix::block_size, widened_stride, 1};
  }

  // `sums` has a row for each of the columns.
  void multiply_columns(Span columns, float* input, Matrix<float> sums, float* widened) const {
    const Matrix<const float> addend = work_.bias_or_c.matrix<const float>(shape_, 0).from(0, columns.first);
    if (addend.data != nullptr) stage(addend.transposed(), columns.count, shape_.rows(), sums.data, lanes_);
    for (Index k = 0; k < work_.size_k; k += block_k_) {
      const PanelsOfB block = block_of(input, k);
      for (Index column = columns.first; column < columns.end(); column += micro_rows) {
        const Index count = std::min<Index>(micro_rows, columns.end() - column);
        const Matrix<float> tile = sums.from(column - columns.first, 0);
        Product product{weights_of({column, count}, {k, block.size_k}, widened),
                        {block.data, panel_columns, 1},
                        tile,
                        block.size_k};
        if (k > 0 || addend.data != nullptr) product.bias_or_c = tile;
        Prefetcher prefetcher = prefetcher_after(columns, column, k);
        multiply_across<Strides>(product, count, lanes_, block.stride(), prefetcher);
      }
    }
    const Matrix<float> c = work_.result.operands[0].matrix<float>(shape_, 0).from(0, columns.first);
    unstage(sums.data, lanes_, columns.count, shape_.rows(), c.transposed());
    epilogue_(0, {0, shape_.rows()}, columns);
  }

  const Epilogue& epilogue_;
  const GemmWork& work_;
  const Shape& shape_;
  AnyMatrix weight_;  // It has a row for each column of C, unless the weight is quantised.
  Index lanes_, block_k_, block_floats_;
};

}  // namespace imbrex::tile::cpu
