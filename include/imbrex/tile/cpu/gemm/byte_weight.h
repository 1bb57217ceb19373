// Feeds a layer's weight to the kernels of byte_kernel.h. A quantised one is read in place. A float one is kept in
// bytes if it can be, and is otherwise rounded as it is read, to the same bytes.
#pragma once

#include "imbrex/tile/cpu/few_rows_work.h"
#include "imbrex/tile/cpu/gemm/byte_kernel.h"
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

  WeightBytes bytes() const {
    if (!layer_.is_quantized()) return WeightBytes::rotated;
    return layer_.quantized.bits == 4 ? WeightBytes::four_bits : WeightBytes::eight_bits;
  }

  // Takes the kept bytes from the context's cache, and first puts them there if that is worth while. To check them at
  // every use would take as long as to round the weight again, so they are kept only where a checksum is remembered.
  void look_up(const Context& context) {
    WeightCache* cache = context.weight_cache;
    if (layer_.is_quantized() || cache == nullptr || !cache->remembers_checksums()) return;
    const StoredWeight weight(layer_.b, size_k_, layer_.outputs, nullptr, lies_by_outputs(layer_, size_k_));
    const std::optional<CheckedBytes> source = weight.bytes();
    if (!source) return;
    const WeightKey key = weight.key(NumberFormat::int8, /*for_few_rows=*/true);
    WeightCache::Found found = cache->find(key, source->fingerprint());
    const auto take_checksum = [&] {
      const std::uint64_t checksum = source->checksum(context);
      cache->note_checksum(key, checksum);
      return checksum;
    };
    if (found.packed != nullptr && (found.checksum ? *found.checksum : take_checksum()) == checksum_in(found.packed)) {
      kept_ = std::move(found.packed);
      return;
    }
    found.packed = nullptr;  // Its memory may now be used again.
    if (found.is_worth_keeping)
      kept_ = cache->reserve(key, head_bytes + BytePanels::bytes(all_blocks()), /*is_larger_than_source=*/false);
    if (kept_ == nullptr) return;
    fill(context);
    checksum_in(kept_) = take_checksum();
    cache->publish(key, kept_);
  }

  // Sets `c` to the input times some outputs' weights, which start a panel. It has room for whole panels. `sums` has
  // room for as many columns, and for each pass of each row.
  void multiply(const InputBytes& input, Span outputs, float* sums, Matrix<float> c) const {
    if (kept_ == nullptr && lies_by_outputs(layer_, size_k_)) return multiply_in_streams(input, outputs, sums, c);
    const Span panels{outputs.first / width, ceil_div(outputs.count, width)};
    const Index rows = input.all_rows();
    std::fill_n(sums, panels.count * rows * width, 0.F);
    if (kept_ != nullptr) {
      kernel_.kept(kept_panels(), panels, input, sums);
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

 private:
  static constexpr Index head_bytes = 64;  // hold the source's checksum

  static std::uint64_t& checksum_in(const WeightCache::Memory& memory) {
    return *static_cast<std::uint64_t*>(memory.get());
  }

  Index all_blocks() const { return ceil_div(layer_.outputs, width) * blocks_; }
  Index steps_of(Index block) const { return std::min(byte_block, size_k_ - block * byte_block); }
  BytePanels kept_panels() const { return {static_cast<char*>(kept_.get()) + head_bytes, all_blocks()}; }

  // Calls use(panel, block, quads, scales) in the order in which the weight lies. A panel's blocks come in their order.
  template <class Use>
  void round_panels(Span panels, Use use) const {
    const bool by_outputs = lies_by_outputs(layer_, size_k_);
    for (Index number = 0; number < panels.count * blocks_; ++number) {
      const Index panel = panels.first + (by_outputs ? number / blocks_ : number % panels.count);
      const Index block = by_outputs ? number % blocks_ : number / panels.count;
      Quads quads;
      const Floats scales = round_weights(kernel_.unit, layer_.b.from(block * byte_block, panel * width),
                                          steps_of(block), lanes_from(panel * width, layer_.outputs), quads);
      use(panel, block, quads, scales);
    }
  }

  void fill(const Context& context) const {
    const BytePanels kept = kept_panels();
    for_each_span(context, ceil_div(layer_.outputs, width), 16, width * size_k_, [&](Span panels) {
      round_panels(panels, [&](Index panel, Index block, const Quads& quads, Floats scales) {
        kept.write(panel * blocks_ + block, quads, scales);
      });
    });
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
      const QuantizedLanes lanes(matrix.block(run.first * blocks_),
                                 apart * blocks_ * QuantizedMatrix::block_bytes(matrix.bits));
      return (matrix.bits == 4 ? kernel_.four_bits : kernel_.eight_bits)(lanes, run.count, input, sums);
    }
    for (Index output = run.first; output < run.end(); ++output, sums += input.all_rows() * width) {
      AnyMatrix lanes = layer_.b.from(0, output);
      lanes.column_stride *= apart;
      for (Index block = 0; block < blocks_; ++block) {
        const AnyMatrix from = lanes.from(block * byte_block, 0);
        for (Index lane = 0; lane < width; ++lane) {
          for (Index line = 0; line < byte_block * from.element_bytes(); line += 64)
            prefetch(static_cast<const char*>(from.from(0, lane).data), 512 + line);
        }
        Quads quads;
        const Floats scales = round_weights(kernel_.unit, from, steps_of(block), width, quads);
        kernel_.rounded(quads, scales, input.at(block), input.all_rows(), sums);
      }
    }
  }

  const ByteKernel& kernel_;
  const FewRowsLayer& layer_;
  Index size_k_, blocks_;
  WeightCache::Memory kept_;
};

}  // namespace imbrex::tile::cpu
