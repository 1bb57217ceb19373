// The forward products of linear layers for few rows, as in decoding. Reading the weights is what takes the time.
//
// The layers that read one input share its rounding and one parallel region. Their outputs are laid end to end, and
// each task takes an equal part. An output is one sum over all of K, so its bits do not depend on those parts.
#pragma once

#include <optional>
#include <vector>

#include "imbrex/tile/cpu/gemm/byte_weight.h"
#include "imbrex/tile/cpu/gemm/skinny.h"
#include "imbrex/tile/cpu/shared_input_work.h"

namespace imbrex::tile::cpu {

// Returns the kernel that multiplies a layer in bytes, or null. A small weight is too quickly read to gain by it, and
// is often a router or a classifier, which is better exact.
inline const ByteKernel* byte_kernel_for(const Context& context, const FewRowsWork& work, const FewRowsLayer& layer) {
  const bool is_large = work.size_k >= 64 && layer.outputs >= 64;
  return work.allows_int8 && (is_large || context.forces_int8) ? byte_kernel_for(context) : nullptr;
}

// The answer decides the bits, so it depends on nothing but shapes, strides and the precision.
inline bool suits_few_rows(const Context& context, const FewRowsWork& work, const FewRowsLayer& layer) {
  constexpr Index most_in_float = 16;
  if (work.rows == 0 || work.size_k == 0 || layer.outputs == 0) return false;
  const bool by_outputs = lies_by_outputs(layer, work.size_k);
  if (!by_outputs && (layer.outputs == 1 || layer.b.column_stride != 1)) return false;
  if (byte_kernel_for(context, work, layer) != nullptr) return work.rows <= 16;
  if (work.rows > most_in_float) return false;
  // Only the outputs are shared out, so few of them with a long K need the general schedule, which can split that.
  return layer.is_quantized() || (by_outputs ? work.size_k >= 2 * line_floats : work.size_k <= 16 * layer.outputs);
}

class FewRowsGemm {
 public:
  // An epilogue may come with a single layer.
  FewRowsGemm(const Context& context, const FewRowsWork& work, const Epilogue* epilogue)
      : context_(context),
        work_(work),
        epilogue_(epilogue),
        temporaries_(context),
        stride_(round_up(work.size_k, byte_block)) {}

  void run() {
    stage_input();
    Index panels = 0;
    weights_.resize(work_.count);
    for (Index i = 0; i < work_.count; ++i) {
      prepare(work_.layers[i], weights_[i]);
      panels += ceil_div(work_.layers[i].outputs, width);
    }
    // Long tasks make long streams. Their sums should stay in L1.
    const Index most_panels = std::clamp<Index>(4096 / work_.rows, 256, 2048) / width;
    const int workers = workers_for(context_, panels, panels * width * work_.size_k * (3 + work_.rows) / 8);
    const Index tasks = round_up(ceil_div(panels, most_panels), workers);
    const Index c_stride = ceil_div(panels, tasks) * width + line_floats;
    const WorkerScratch scratch(temporaries_, workers, 3 * work_.rows * c_stride);
    for_each_task(context_, tasks, workers, [&](Index task, int worker) {
      Index first = share(panels, tasks, task) * width, end = share(panels, tasks, task + 1) * width;
      for (Index i = 0; i < work_.count && end > 0; ++i) {
        const Index outputs = work_.layers[i].outputs, start = std::max<Index>(first, 0);
        if (start < outputs) multiply(i, {start, std::min(end, outputs) - start}, {scratch[worker], c_stride, 1});
        first -= round_up(outputs, width);
        end -= round_up(outputs, width);
      }
    });
  }

 private:
  // Makes dense rows of floats, with zeros up to a whole block.
  void stage_input() {
    complete_input(context_);
    a_ = temporaries_.take<float>(work_.rows * stride_);
    for (Index row = 0; stride_ > work_.size_k && row < work_.rows; ++row)
      std::fill_n(a_ + (row + 1) * stride_ - byte_block, byte_block, 0.F);
    stage(work_.a, work_.rows, work_.size_k, a_, stride_);
  }

  void prepare(const FewRowsLayer& layer, std::optional<ByteWeight>& weight) {
    const ByteKernel* kernel = byte_kernel_for(context_, work_, layer);
    if (kernel == nullptr) return;
    weight.emplace(*kernel, layer, work_.size_k);
    weight->look_up(context_);
    if (context_.counts != nullptr) {
      context_.counts->narrow += work_.rows * work_.size_k * layer.outputs;
      context_.counts->int8 += work_.rows * work_.size_k * layer.outputs;
    }
    const WeightBytes bytes = weight->bytes();
    InputBytes& input = inputs_[static_cast<int>(bytes)];
    if (input.data != nullptr) return;
    // While memory sets the pace, a second pass is free, and it takes away the larger part of the error.
    input = {nullptr, work_.rows, work_.rows <= 2 && bytes != WeightBytes::four_bits ? 2 : 1, stride_ / byte_block};
    input.data = temporaries_.take<InputBlock>(input.all_rows() * input.blocks);
    const Index blocks = input.rows * input.blocks;
    if (blocks <= 1024) return round_input(kernel->unit, bytes, a_, {0, blocks}, input);
    for_each_span(context_, blocks, 256, 2 * byte_block,
                  [&](Span some) { round_input(kernel->unit, bytes, a_, some, input); });
  }

  // `c` is scratch memory, which goes on for twice as many rows again.
  void multiply(Index number, Span outputs, Matrix<float> c) const {
    const FewRowsLayer& layer = work_.layers[number];
    const Matrix<float> spare = c.from(work_.rows, 0);
    if (const std::optional<ByteWeight>& weight = weights_[number]) {
      weight->multiply(inputs_[static_cast<int>(weight->bytes())], outputs, spare.data, c);
      for (Index row = 0; row < work_.rows; ++row) mend(layer, row, outputs, c.at(row, 0), spare);
    } else {
      multiply_in_float(layer, {0, work_.rows}, outputs, c);
    }
    if (layer.bias_or_c.data != nullptr) {
      stage(layer.bias_or_c.from(0, outputs.first), work_.rows, outputs.count, spare.data, spare.row_stride);
      for (Index row = 0; row < work_.rows; ++row) {
        for_each_cursor(0, outputs.count,
                        [&](auto at) { at.store(c.at(row, 0), at.load(c.at(row, 0)) + at.load(spare.at(row, 0))); });
      }
    }
    if (const LowRankUpdate& update = layer.update; update.rank > 0)
      add_update({update.left, update.right.from(0, outputs.first), update.rank}, c, {0, work_.rows},
                 {0, outputs.count});
    unstage(c.data, c.row_stride, work_.rows, outputs.count, layer.out.from(0, outputs.first));
    if (epilogue_ != nullptr) (*epilogue_)(0, {0, work_.rows}, outputs);
  }

  void multiply_in_float(const FewRowsLayer& layer, Span rows, Span outputs, Matrix<float> c) const {
    const float* a = a_ + rows.first * stride_;
    if (layer.is_quantized()) return multiply_quantized(a, rows.count, layer.quantized, outputs, c);
    multiply_in_place({{a, stride_, 1}, {}, c, work_.size_k}, layer.b.from(0, outputs.first),
                      /*by_bands=*/!lies_by_outputs(layer, work_.size_k), rows.count, outputs.count);
  }

  // Computes in float whichever of a row's results the bytes have left without a finite value.
  void mend(const FewRowsLayer& layer, Index row, Span outputs, float* results, Matrix<float> spare) const {
    Floats failures = 0.F;
    for_each_cursor(0, outputs.count,
                    [&](auto at) { failures = where(abs(at.load(results)) < infinity, failures, 1.F); });
    if (fold_lanes(SumFold{}, failures) == 0) return;
    multiply_in_float(layer, {row, 1}, outputs, spare);
    for_each_cursor(0, outputs.count, [&](auto at) {
      at.store(results, where(abs(at.load(results)) < infinity, at.load(results), at.load(spare.data)));
    });
  }

  const Context& context_;
  const FewRowsWork& work_;
  const Epilogue* epilogue_;
  Temporaries temporaries_;
  Index stride_;
  float* a_ = nullptr;
  InputBytes inputs_[3];                            // for each kind of WeightBytes
  std::vector<std::optional<ByteWeight>> weights_;  // A layer without one is multiplied in float.
};

// These return whether they computed the products.
inline bool multiply_few_rows(const Context& context, const FewRowsWork& work) {
  const auto suits = [&](const FewRowsLayer& layer) { return suits_few_rows(context, work, layer); };
  if (!std::all_of(work.layers, work.layers + work.count, suits)) return false;
  FewRowsGemm(context, work, nullptr).run();
  return true;
}

inline bool few_rows_gemm(const Context& context, const Epilogue& epilogue, const GemmWork& product) {
  const Shape& shape = product.result.shape;
  if (!product.b_is_weight || !product.is_forward || shape.batch() != 1 || shape.rows() > FewRowsWork::most_rows)
    return false;
  FewRowsLayer layer{shape.columns(), product.result.operands[0].any_matrix(shape, 0), product.b.any_matrix(shape, 0)};
  if (product.quantized_b != nullptr) layer.quantized = *product.quantized_b;
  layer.bias_or_c = product.bias_or_c.any_matrix(shape, 0);
  const FewRowsWork work{product.a.any_matrix(shape, 0),
                         shape.rows(),
                         product.size_k,
                         &layer,
                         1,
                         product.formats.first == NumberFormat::int8};
  if (!suits_few_rows(context, work, layer)) return false;
  FewRowsGemm(context, work, &epilogue).run();
  return true;
}

}  // namespace imbrex::tile::cpu
