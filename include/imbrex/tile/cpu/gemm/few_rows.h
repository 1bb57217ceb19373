// The forward products of linear layers for few rows, as in decoding. Reading the weights is what takes the time.
//
// The layers that read one input share its rounding and one parallel region. Their outputs are laid end to end, and
// each task takes an equal part. An output is one sum over all of K, so its bits do not depend on those parts.
//
// The kernels for bytes are also the fastest for more rows, wherever no int8 micro-kernel pays. They then take the rows
// in bands.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "imbrex/tile/cpu/gemm/byte_weight.h"
#include "imbrex/tile/cpu/gemm/narrow.h"
#include "imbrex/tile/cpu/gemm/plan.h"
#include "imbrex/tile/cpu/gemm/skinny.h"
#include "imbrex/tile/cpu/shared_input_work.h"

namespace imbrex::tile::cpu {

constexpr Index few_rows = 16;

// Returns the kernel that multiplies a layer in bytes, or null. A small weight gains too little to pay for rounding the
// input, and is often a router or a classifier, which is better exact.
inline const ByteKernel* byte_kernel_for(const Context& context, const FewRowsWork& work, const FewRowsLayer& layer) {
  if (!work.allows_int8) return nullptr;
  if (work.rows > few_rows) {
    Shape shape;
    shape.sizes[row_axis] = work.rows, shape.sizes[column_axis] = layer.outputs;
    if (layer.outputs < 128 || int8_kernel_for(context, shape, work.size_k) != nullptr) return nullptr;
  }
  return (work.size_k >= 64 && layer.outputs >= 64) || context.forces_int8 ? byte_kernel_for(context) : nullptr;
}

// The answer decides the bits, so it depends on nothing but shapes, strides and the precision.
inline bool suits_few_rows(const Context& context, const FewRowsWork& work, const FewRowsLayer& layer) {
  if (work.rows == 0 || work.size_k == 0 || layer.outputs == 0) return false;
  const bool by_outputs = lies_by_outputs(layer, work.size_k);
  if (!by_outputs && (layer.outputs == 1 || layer.b.column_stride != 1)) return false;
  if (byte_kernel_for(context, work, layer) != nullptr) return true;
  // Once the rows nearly fill their vectors, the register tile of swapped.h beats dot products.
  const bool is_better_swapped = by_outputs && layer.outputs >= 128 && (layer.is_quantized() || layer.b.is_float());
  if (work.rows > (is_better_swapped ? 12 : few_rows)) return false;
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
        stride_(round_up(work.size_k, byte_block)),
        groups_(work.rows >= 8 * most_band_rows * context.threads.count ? context.threads.count : 1),
        bands_(round_up(ceil_div(work.rows, most_band_rows), groups_)),
        layers_(work.count) {}

  void run() {
    const Index panels = prepare(), band_rows = bands_ > 1 ? most_band_rows : work_.rows;
    // Long tasks make long streams, but their sums should stay in L1. If several bands read the weights, those must fit
    // L2.
    const Index most_outputs = bands_ > 1 ? std::clamp<Index>(packed_block_bytes() / stride_, 32, 256)
                                          : std::clamp<Index>(4096 / band_rows, 256, 2048);
    const int workers = workers_for(context_, panels * bands_, panels * width * work_.size_k * (3 + work_.rows) / 8);
    const Index parts = round_up(ceil_div(panels, most_outputs / width), ceil_div(workers, bands_));
    const Index c_stride = ceil_div(panels, parts) * width + line_floats;
    const WorkerScratch scratch(temporaries_, workers, 3 * band_rows * c_stride);
    const Index room_floats = unpacked_floats(ceil_div(panels, parts));
    const WorkerScratch rooms(temporaries_, workers, work_.count * room_floats);
    std::vector<Index> unpacked_parts(room_floats > 0 ? workers : 0, -1);
    for_each_task(context_, parts * bands_, workers, [&](Index task, int worker) {
      const Index own_bands = bands_ / groups_, part = task / own_bands % parts;
      const Span rows = band(task / (own_bands * parts) * own_bands + task % own_bands);
      const bool is_filled = room_floats > 0 && std::exchange(unpacked_parts[worker], part) == part;
      Index first = share(panels, parts, part) * width, end = share(panels, parts, part + 1) * width;
      for (Index i = 0; i < work_.count && end > 0; ++i) {
        const Index outputs = work_.layers[i].outputs, start = std::max<Index>(first, 0), stop = std::min(end, outputs);
        if (start < stop) {
          multiply(i, rows, {start, stop - start}, {scratch[worker], c_stride, 1},
                   {rooms[worker] + i * room_floats, is_filled});
        }
        first -= round_up(outputs, width);
        end -= round_up(outputs, width);
      }
    });
  }

 private:
  static constexpr Index most_band_rows = 24;

  struct RoundedRows {
    InputBlock* blocks = nullptr;  // They lie band after band.
    Index passes = 1;
    float* shifts = nullptr;  // An output layer's results gain one for each row.
  };

  struct Layer {
    std::optional<ByteWeight> weight;  // A layer without one is multiplied in float.
    RoundedRows input;
  };

  // A worker unpacks its part of a quantised weight there, once for all the bands that it takes in a row.
  struct Room {
    void* memory;
    bool is_filled;
  };

  bool unpacks(Index number) const { return bands_ > 1 && work_.layers[number].is_quantized(); }

  // Returns the size of a room for so many panels, or zero if no layer needs one.
  Index unpacked_floats(Index panels) const {
    for (Index i = 0; i < work_.count; ++i) {
      if (unpacks(i)) return ceil_div(BytePanels::bytes(panels * stride_ / byte_block), 64) * line_floats;
    }
    return 0;
  }

  Span band(Index number) const {
    const Index tiles = ceil_div(work_.rows, byte_tile_rows), first = share(tiles, bands_, number) * byte_tile_rows;
    return {first, std::min(work_.rows, share(tiles, bands_, number + 1) * byte_tile_rows) - first};
  }

  InputBytes bytes_of(const RoundedRows& input, Span band) const {
    const Index blocks = stride_ / byte_block;
    return {input.blocks + band.first * input.passes * blocks, band.count, input.passes, blocks};
  }

  // Returns the number of panels. The input is rounded while the samples of the weights are on their way.
  Index prepare() {
    Index panels = 0;
    for (Index i = 0; i < work_.count; ++i) {
      const FewRowsLayer& layer = work_.layers[i];
      panels += ceil_div(layer.outputs, width);
      if (const ByteKernel* kernel = byte_kernel_for(context_, work_, layer)) {
        layers_[i].weight.emplace(*kernel, layer, work_.size_k).prefetch_source(context_);
        count_in_int8(layer);
      }
    }
    stage_input();
    RoundedRows shared[5];  // Each kind of WeightBytes has one.
    for (auto& [weight, input] : layers_) {
      if (!weight) continue;
      RoundedRows& usual = shared[static_cast<int>(weight->bytes())];
      if (!weight->has_output_recipe() && usual.blocks == nullptr) usual = round_rows(*weight);
      weight->prepare(context_, temporaries_, /*are_read_again=*/bands_ > 1);
      input = weight->has_output_recipe() ? round_rows(*weight) : usual;
    }
    return panels;
  }

  void count_in_int8(const FewRowsLayer& layer) const {
    if (context_.counts == nullptr) return;
    const Index products = work_.rows * work_.size_k * layer.outputs;
    context_.counts->narrow += products;
    context_.counts->int8 += products;
  }

  // Makes dense rows of floats, with zeros up to a whole block, unless the input has them already.
  void stage_input() {
    complete_input(context_);
    const AnyMatrix& a = work_.a;
    a_ = static_cast<const float*>(a.data);
    if (a.is_float() && a.column_stride == 1 && work_.size_k == stride_ && (a.row_stride == stride_ || work_.rows == 1))
      return;
    auto* dense = temporaries_.take<float>(work_.rows * stride_);
    for_each_span(context_, work_.rows, few_rows, stride_, [&](Span rows) {
      for (Index row = rows.first; stride_ > work_.size_k && row < rows.end(); ++row)
        std::fill_n(dense + (row + 1) * stride_ - byte_block, byte_block, 0.F);
      stage(a.from(rows.first, 0), rows.count, work_.size_k, dense + rows.first * stride_, stride_);
    });
    a_ = dense;
  }

  RoundedRows round_rows(const ByteWeight& weight) {
    RoundedRows input;
    // While memory sets the pace, a second pass is free, and it takes away the input's share of the error.
    input.passes = work_.rows <= 2 && !weight.has_four_bits() ? 2 : 1;
    input.blocks = temporaries_.take<InputBlock>(work_.rows * input.passes * stride_ / byte_block);
    float* scaled = nullptr;
    if (weight.has_output_recipe()) {
      input.shifts = temporaries_.take<float>(work_.rows);
      scaled = temporaries_.take<float>(work_.rows * stride_);
    }
    // Rounding an element costs as much as four of a simple kernel. A single band is shared out by its rows.
    const int workers = workers_for(context_, work_.rows, 4 * work_.rows * stride_);
    const Index pieces = bands_ > 1 ? 1 : workers;
    for_each_task(context_, bands_ * pieces, workers, [&](Index task, int /*worker*/) {
      const Span all = band(task / pieces);
      const Index first = share(all.count, pieces, task % pieces), end = share(all.count, pieces, task % pieces + 1);
      for (Index row = all.first + first; scaled != nullptr && row < all.first + end; ++row)
        input.shifts[row] = weight.output_recipe().scale_input(a_ + row * stride_, scaled + row * stride_);
      round_input(weight.unit(), weight.bytes(), (scaled != nullptr ? scaled : a_) + all.first * stride_,
                  {first, end - first}, bytes_of(input, all));
    });
    return input;
  }

  // `c` is scratch memory, which goes on for twice as many rows again.
  void multiply(Index number, Span rows, Span outputs, Matrix<float> c, Room room) const {
    const FewRowsLayer& layer = work_.layers[number];
    const Matrix<float> spare = c.from(rows.count, 0);
    if (const auto& [weight, input] = layers_[number]; weight) {
      const auto multiply_by = [&, bytes = bytes_of(input, rows)](const ByteWeight& ready) {
        ready.multiply(bytes, outputs, spare.data, c, layer.out.from(rows.first, outputs.first));
      };
      unpacks(number) ? multiply_by(weight->unpacked(outputs, room.memory, room.is_filled)) : multiply_by(*weight);
      for (Index row = rows.first; row < rows.end(); ++row)
        finish_row(layer, row, input.shifts != nullptr ? input.shifts[row] : 0.F, outputs, c.at(row - rows.first, 0),
                   spare);
    } else {
      multiply_in_float(layer, rows, outputs, c);
    }
    if (layer.bias_or_c.data != nullptr) {
      const Index distinct = layer.bias_or_c.row_stride != 0 ? rows.count : 1;
      stage(layer.bias_or_c.from(rows.first, outputs.first), distinct, outputs.count, spare.data, spare.row_stride);
      for (Index row = 0; row < rows.count; ++row) {
        float* sums = c.at(row, 0);
        const float* terms = spare.at(distinct > 1 ? row : 0, 0);
        for_each_cursor(0, outputs.count, [&](auto at) { at.store(sums, at.load(sums) + at.load(terms)); });
      }
    }
    if (const LowRankUpdate& update = layer.update; update.rank > 0) {
      add_update({update.left.from(rows.first, 0), update.right.from(0, outputs.first), update.rank}, c,
                 {0, rows.count}, {0, outputs.count});
    }
    unstage(c.data, c.row_stride, rows.count, outputs.count, layer.out.from(rows.first, outputs.first));
    if (epilogue_ != nullptr) (*epilogue_)(0, rows, outputs);
  }

  void multiply_in_float(const FewRowsLayer& layer, Span rows, Span outputs, Matrix<float> c) const {
    const float* a = a_ + rows.first * stride_;
    if (layer.is_quantized()) return multiply_quantized(a, rows.count, layer.quantized, outputs, c);
    multiply_in_place({{a, stride_, 1}, {}, c, work_.size_k}, layer.b.from(0, outputs.first),
                      /*by_bands=*/!lies_by_outputs(layer, work_.size_k), rows.count, outputs.count);
  }

  // Shifts a row's results, and computes in float whichever of them the bytes have left without a finite value.
  void finish_row(const FewRowsLayer& layer, Index row, float shift, Span outputs, float* results,
                  Matrix<float> spare) const {
    Bits failures = 0U;  // Zero times a value that is not finite is NaN.
    for_each_cursor(0, outputs.count, [&](auto at) {
      const Floats shifted = at.load(results) + shift;
      at.store(results, shifted);
      failures = failures | to_bits(shifted * 0.F);
    });
    if (fold_lanes(SumFold{}, from_bits(failures)) == 0) return;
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
  Index groups_;  // Many bands make one group for each thread, whose rows then stay in its own caches.
  Index bands_;
  std::vector<Layer> layers_;
  const float* a_ = nullptr;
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
  if (!product.b_is_weight || !product.is_forward || shape.batch() != 1) return false;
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
