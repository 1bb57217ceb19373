// Feeds a layer's weight to the kernels of byte_kernel.h. A quantised one is read in place for few rows. A float one is
// kept in bytes if it can be, and is otherwise rounded as it is read, to the same bytes.
#pragma once

#include <vector>

#include "imbrex/tile/cpu/few_rows_work.h"
#include "imbrex/tile/cpu/gemm/byte_kernel.h"
#include "imbrex/tile/cpu/gemm/output_recipe.h"
#include "imbrex/tile/cpu/gemm/stored_weight.h"

namespace imbrex::tile::cpu {

// Says whether B's columns are adjacent elements, as in nn.Linear. Otherwise its rows are, as in GPT-2's Conv1D.
inline bool lies_by_outputs(const FewRowsLayer& layer, Index size_k) {
  return layer.is_quantized() || (size_k > 1 && layer.b.row_stride == 1);
}

class ByteWeight {
 public:
  ByteWeight(const ByteKernel& kernel, const FewRowsLayer& layer, Index size_k)
      : kernel_(kernel), layer_(layer), size_k_(size_k), blocks_(ceil_div(size_k, byte_block)) {}

  ByteUnit unit() const { return kernel_.unit; }

  WeightBytes bytes() const {
    if (!layer_.is_quantized()) return WeightBytes::rotated;
    if (const CodeTable* table = layer_.quantized.table)
      return table->has_first_code_high ? WeightBytes::high_first : WeightBytes::low_first;
    return layer_.quantized.bits == 4 ? WeightBytes::four_bits : WeightBytes::eight_bits;
  }

  bool has_four_bits() const { return layer_.is_quantized() && layer_.quantized.bits == 4; }
  bool has_output_recipe() const { return !layer_.is_quantized() && OutputRecipe::suits(layer_.outputs, size_k_); }
  OutputRecipe output_recipe() const { return {recipe_, blocks_ * byte_block}; }

  // Begins the reading that `prepare` would otherwise wait for.
  void prefetch_source(const Context& context) const {
    if (const std::optional<CheckedBytes> source = source_to_keep(context)) source->prefetch_fingerprint();
  }

  // Finds a float weight's panels in the context's cache, or puts them there if that is worth while. Otherwise it makes
  // panels in temporary memory if they `are_read_again`, and else leaves the weight to `multiply`.
  void prepare(const Context& context, Temporaries& temporaries, bool are_read_again) {
    if (layer_.is_quantized()) return;
    if (const std::optional<CheckedBytes> source = source_to_keep(context); source && look_up(context, *source)) return;
    if (!are_read_again && !has_output_recipe()) return;
    lay_out(temporaries.take<char>(are_read_again ? all_bytes() : head_bytes()), are_read_again);
    fill(context);
  }

  // Returns this quantised weight with the panels of some outputs in `room`, where they may already be. Each worker has
  // its own room, since to write the lines that another core has read takes far longer than to unpack the codes.
  ByteWeight unpacked(Span outputs, void* room, bool is_filled) const {
    const Span panels = panels_of(outputs);
    ByteWeight part = *this;
    part.panels_.emplace(room, panels.count * blocks_);
    part.first_panel_ = panels.first;
    if (!is_filled) part.copy_panels(panels);
    return part;
  }

  // Sets `c` to the input times some outputs' weights, which start a panel. It has room for whole panels. `sums` has
  // room for as many columns, and for each pass of each row. Many rows also fetch the place where `c` goes next, `out`.
  void multiply(const InputBytes& input, Span outputs, float* sums, Matrix<float> c, AnyMatrix out) const {
    if (!panels_ && lies_by_outputs(layer_, size_k_)) return multiply_in_streams(input, outputs, sums, c);
    if (!panels_ || input.rows <= 4 * byte_tile_rows) return multiply_panels(input, outputs, sums, c);
    constexpr Index step = Index{2} * width;  // A register tile has so many outputs.
    for (Index done = 0; done < outputs.count; done += step) {
      for (Index row = 0; row < input.rows; ++row) {
        for (Index line = 0; line < step; line += line_floats)
          prefetch(static_cast<const char*>(out.from(row, done).data), line * out.element_bytes());
      }
      multiply_panels(input, {outputs.first + done, std::min(step, outputs.count - done)}, sums, c.from(0, done));
    }
  }

 private:
  // Returns the places in `panels_` of some outputs' panels.
  Span panels_of(Span outputs) const { return {outputs.first / width - first_panel_, ceil_div(outputs.count, width)}; }

  void multiply_panels(const InputBytes& input, Span outputs, float* sums, Matrix<float> c) const {
    const Span panels = panels_of(outputs);
    const Index rows = input.all_rows();
    if (panels_ && rows <= 4 * byte_tile_rows) panels_->prefetch_from(panels.first * blocks_);
    std::fill_n(sums, panels.count * rows * width, 0.F);
    if (panels_) {
      (block_fits_halves(bytes()) ? kernel_.panels : kernel_.eight_bit_panels)(*panels_, panels, input, sums);
    } else {
      round_panels(panels, [&](Index panel, Index block, const Quads& quads, Floats scales) {
        kernel_.rounded(quads, scales, input.at(block), rows, sums + (panel - panels.first) * rows * width);
      });
    }
    add_passes(input, panels.count, sums);
    for (Index row = 0; row < input.rows; ++row) {
      for (Index panel = 0; panel < panels.count; ++panel)
        store(c.at(row, panel * width), load(sums + (panel * rows + row) * width));
    }
  }

  // The memory has a cache line with the source's checksum, then any output layer's recipe, and then the panels.
  static constexpr Index checksum_bytes = 64;

  Index head_bytes() const {
    return checksum_bytes + (has_output_recipe() ? OutputRecipe::bytes(blocks_ * byte_block) : 0);
  }
  Index all_bytes() const { return head_bytes() + BytePanels::bytes(all_blocks()); }
  Index all_blocks() const { return ceil_div(layer_.outputs, width) * blocks_; }
  Index steps_of(Index block) const { return std::min(byte_block, size_k_ - block * byte_block); }
  StoredWeight stored() const { return {layer_.b, size_k_, layer_.outputs, nullptr, lies_by_outputs(layer_, size_k_)}; }

  void lay_out(void* memory, bool has_panels) {
    if (has_output_recipe()) recipe_ = reinterpret_cast<float*>(static_cast<char*>(memory) + checksum_bytes);
    if (has_panels) panels_.emplace(static_cast<char*>(memory) + head_bytes(), all_blocks());
  }

  std::optional<CheckedBytes> source_to_keep(const Context& context) const {
    return layer_.is_quantized() || context.weight_cache == nullptr ? std::nullopt : stored().bytes();
  }

  // Returns whether the weight is kept by now.
  bool look_up(const Context& context, const CheckedBytes& source) {
    WeightCache& cache = *context.weight_cache;
    const WeightKey key = stored().key(NumberFormat::int8, /*for_few_rows=*/true);
    const auto take_checksum = [&] {
      const std::uint64_t checksum = source.checksum(context);
      cache.note_checksum(key, checksum);
      return checksum;
    };
    const auto kept_checksum = [&]() -> std::uint64_t& { return *static_cast<std::uint64_t*>(kept_.get()); };
    WeightCache::Found found = cache.find(key, source.fingerprint());
    kept_ = std::move(found.packed);
    if (kept_ && (found.has_checksum ? found.checksum : take_checksum()) == kept_checksum()) {
      lay_out(kept_.get(), /*has_panels=*/true);
      return true;
    }
    kept_ = {};  // Its memory may now be used again.
    if (found.is_worth_keeping) kept_ = cache.reserve(key, all_bytes(), /*is_larger_than_source=*/false);
    if (!kept_) return false;
    lay_out(kept_.get(), /*has_panels=*/true);
    fill(context);
    kept_checksum() = take_checksum();
    cache.publish(key, kept_);
    return true;
  }

  void fill(const Context& context) const {
    if (recipe_ != nullptr) output_recipe().choose(context, layer_.b, size_k_, layer_.outputs);
    if (!panels_) return;
    for_each_span(context, ceil_div(layer_.outputs, width), 128 / width, width * size_k_, [&](Span panels) {
      round_panels(panels, [&](Index panel, Index block, const Quads& quads, Floats scales) {
        panels_->write(panel * blocks_ + block, quads, scales);
      });
    });
  }

  void copy_panels(Span panels) const {
    const QuantizedMatrix& matrix = layer_.quantized;
    const Index row_bytes = matrix.bytes_of(blocks_);
    std::vector<std::uint8_t> padded;
    for (Index panel = panels.first; panel < panels.end(); ++panel) {
      const std::uint8_t* rows = matrix.block(panel * width * blocks_);
      if (const Index count = matrix.rows - panel * width; count < width) {
        padded.resize(width * row_bytes);
        std::copy_n(rows, count * row_bytes, padded.data());
        rows = padded.data();
      }
      const auto copy = [&](auto lanes) {
        copy_codes(lanes, rows, blocks_, *panels_, (panel - first_panel_) * blocks_);
      };
      if (ScaleSquare scales; matrix.table != nullptr) {
        copy(PairedLanes(matrix, rows, panel * width, /*apart=*/1, scales));
      } else {
        matrix.bits == 4 ? copy(QuantizedLanes<4>(rows, row_bytes)) : copy(QuantizedLanes<8>(rows, row_bytes));
      }
    }
  }

  // `b` starts at the first step, and has a column for each lane.
  Floats round_block(AnyMatrix b, Index block, Index lanes, Index ahead, Quads& quads) const {
    const StepMap map = recipe_ != nullptr ? output_recipe().weight_map().from(block * byte_block) : StepMap{};
    return round_weights(kernel_.unit, b.from(block * byte_block, 0), steps_of(block), lanes, ahead, map, quads);
  }

  // Calls use(panel, block, quads, scales) in the order in which the weight lies. A panel's blocks come in their order.
  template <class Use>
  void round_panels(Span panels, Use use) const {
    const AnyMatrix& b = layer_.b;
    const bool by_outputs = lies_by_outputs(layer_, size_k_);
    const Index ahead = by_outputs ? width * b.column_stride : byte_block * b.row_stride;
    for (Index outer = 0; outer < (by_outputs ? panels.count : blocks_); ++outer) {
      for (Index inner = 0; inner < (by_outputs ? blocks_ : panels.count); ++inner) {
        const Index panel = panels.first + (by_outputs ? outer : inner), block = by_outputs ? inner : outer;
        Quads quads;
        const Floats scales =
            round_block(b.from(0, panel * width), block, lanes_from(panel * width, layer_.outputs), ahead, quads);
        use(panel, block, quads, scales);
      }
    }
  }

  static void add_passes(const InputBytes& input, Index panels, float* sums) {
    const Index second = input.rows * width;
    for (Index panel = 0; input.passes > 1 && panel < panels; ++panel, sums += 2 * second) {
      for (Index i = 0; i < second; i += width) store(sums + i, load(sums + i) + load(sums + second + i));
    }
  }

  // Each lane takes a run of outputs, and so reads a long stream of its own. A run of odd length keeps the streams in
  // different sets of the cache. An output that is left over fills all the lanes.
  void multiply_in_streams(const InputBytes& input, Span outputs, float* sums, Matrix<float> c) const {
    const Index rows = input.all_rows();
    for (Index done = 0; done < outputs.count;) {
      const Index whole = (outputs.count - done) / width;
      const Index apart = whole > 1 && whole % 2 == 0 ? whole - 1 : whole, panels = std::max<Index>(apart, 1);
      std::fill_n(sums, panels * rows * width, 0.F);
      multiply_runs(input, {outputs.first + done, panels}, apart, sums);
      add_passes(input, panels, sums);
      const Index lanes = apart > 0 ? width : 1;
      for (Index row = 0; row < input.rows; ++row)
        unstage(sums + row * width, rows * width, panels, lanes, Matrix<float>{c.at(row, done), 1, panels});
      done += panels * lanes;
    }
  }

  // The first lane takes the outputs of `run`, and each other lane those that come `apart` later.
  void multiply_runs(const InputBytes& input, Span run, Index apart, float* sums) const {
    if (const QuantizedMatrix& matrix = layer_.quantized; layer_.is_quantized()) {
      if (matrix.table != nullptr) return kernel_.paired_codes(matrix, run, apart, input, sums);
      const auto multiply = matrix.bits == 4 ? kernel_.four_bits : kernel_.eight_bits;
      const Index stride = matrix.bytes_of(apart * blocks_);
      return multiply(matrix.block(run.first * blocks_), stride, run.count, input, sums);
    }
    for (Index output = run.first; output < run.end(); ++output, sums += input.all_rows() * width) {
      AnyMatrix lanes = layer_.b.from(0, output);
      lanes.column_stride *= apart;
      for (Index block = 0; block < blocks_; ++block) {
        Quads quads;
        const Floats scales = round_block(lanes, block, width, /*ahead=*/4 * byte_block, quads);
        kernel_.rounded(quads, scales, input.at(block), input.all_rows(), sums);
      }
    }
  }

  const ByteKernel& kernel_;
  const FewRowsLayer& layer_;
  Index size_k_, blocks_;
  SharedMemory kept_;
  float* recipe_ = nullptr;
  std::optional<BytePanels> panels_;
  Index first_panel_ = 0;
};

}  // namespace imbrex::tile::cpu
