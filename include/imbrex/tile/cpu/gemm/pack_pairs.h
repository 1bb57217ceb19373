// Packs operands as pairs of 16-bit numbers: block-scaled int16, or bfloat16 as it is.
#pragma once

#include <numeric>

#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu {

constexpr Index pair_k_step = Index{2} * isa::micro_unroll;  // KR: a block ends with zeros up to a multiple

template <Index Lines>
struct alignas(64) PairBlock {
  float steps[round_up(Lines, line_floats)];  // what one unit of each line's numbers is worth
  float pairs[scale_k / 2 * Lines];           // their bits; each step of K has adjacent lines
};

template <Index Lines>
class PairPacker {
 public:
  static constexpr Index group = std::lcm(Lines, Index{width}), vectors = group / width;

  static constexpr Packing packing() {
    return {Lines, group, [](Index /*block_k*/) { return Index{sizeof(PairBlock<Lines>)}; },
            // NOLINTNEXTLINE(readability-non-const-parameter)
            [](const PackedMatrix& packed, PackTask task, PackTask next, float* scratch) {
              PairPacker(packed, task, scratch).pack(next);
            }};
  }

 private:
  PairPacker(const PackedMatrix& packed, PackTask task, float* tile)
      : packed_(packed),
        lines_(task.lines),
        block_(task.block),
        k_(task.block * scale_k),
        size_k_(packed.k_of(task.block)),
        tile_(tile) {}

  PairBlock<Lines>* at(Index line) const {
    return reinterpret_cast<PairBlock<Lines>*>(packed_.at(lines_.first + line, block_));
  }

  Index place(Index vector) const { return block_ * packed_.stride + lines_.first + vector * width; }

  // Without factors, the values are bfloat16 already.
  IMBREX_FLATTEN void pack(PackTask next) {
    const AnyMatrix source = packed_.source.matrix;
    const Index padded = round_up(size_k_, pair_k_step);
    if (lines_.count < group || size_k_ < padded) std::fill_n(tile_, padded * group, 0.F);
    stage(source.from(k_, lines_.first), size_k_, lines_.count, tile_, group);
    if (packed_.sums != nullptr) sum();

    prefetcher_.add(source.from(next.block * scale_k, next.lines.first), packed_.k_of(next.block), next.lines.count);
    for (Index line = 0; line < group; line += Lines)  // and first, where the pairs will go
      prefetcher_.add_bytes(at(line)->pairs, padded / 2 * Lines * Index{sizeof(float)});
    Floats scales[vectors];
    alignas(64) float steps[group];
    if (packed_.scaling.factors == nullptr) {
      std::fill_n(steps, group, 1.F);
      write_pairs([](Floats x, Index /*vector*/) { return to_bits(x) >> 16; });
    } else {
      choose_scales(scales, steps);
      constexpr float rounder = 12582912.F;  // 1.5 * 2^23 leaves the nearest integer in the low bits
      write_pairs([&](Floats x, Index vector) { return to_bits(fma(x, scales[vector], rounder)); });
    }
    for (Index line = 0; line < group; line += Lines) std::copy_n(steps + line, Lines, at(line)->steps);
  }

  void sum() const {
    Floats totals[vectors];
    unrolled<vectors>([&](auto j) { totals[j] = 0.F; });
    for (Index k = 0; k < size_k_; ++k)
      unrolled<vectors>([&](auto j) { totals[j] = totals[j] + load(tile_ + k * group + j * width); });
    unrolled<vectors>([&](auto j) { store(packed_.sums + place(j), totals[j]); });
  }

  // Balances the tile in place. A line's norm is scaled to just under the square root of 2^31, with room for the
  // rounding, so by Cauchy-Schwarz no sum of products can overflow.
  void choose_scales(Floats (&scales)[vectors], float* steps) {
    constexpr float most_norm = 46300.F, most_value = 32767.F, least = 0x1p-40F;  // whose squares are still normal
    const Scaling scaling = packed_.scaling;
    Floats squares[vectors], signal[vectors], largest[vectors];
    unrolled<vectors>([&](auto j) { squares[j] = signal[j] = largest[j] = 0.F; });
    Prefetcher::Run run = prefetcher_.resume();
    for (Index k = 0; k < size_k_; ++k) {
      prefetcher_.step(run);
      prefetcher_.step(run);
      const Floats factor = scaling.factors[k_ + k], weight = scaling.weights[k_ + k];
      unrolled<vectors>([&](auto j) {
        float* values = tile_ + k * group + j * width;
        const Floats x = load(values) * factor, square = x * x;
        store(values, x);
        squares[j] = squares[j] + square;
        signal[j] = fma(square, weight, signal[j]);
        largest[j] = max(abs(x), largest[j]);
      });
    }
    prefetcher_.pause(run);

    alignas(64) float sizes[group];
    unrolled<vectors>([&](auto j) {
      // The largest value becomes a whole number, which makes constant and binary data exact.
      const Floats whole = min(most_value, most_norm * largest[j] / sqrt(squares[j])) - 0.5F + 0x1p23F - 0x1p23F;
      const Floats step = where(largest[j] > least, largest[j] / whole, 0.F);
      scales[j] = where(largest[j] > least, whole / largest[j], 0.F);
      store(packed_.squares + place(j), squares[j]);
      store(packed_.signal + place(j), signal[j]);
      store(packed_.steps + place(j), step * step);
      store(steps + j * width, step * scaling.unit);
      store(sizes + j * width, largest[j]);
    });
    for (Index line = 0; line < lines_.count; ++line) {
      if (sizes[line] > 0 && sizes[line] <= least) packed_.flag(lines_.first + line, block_) = 1;
    }
  }

  // `narrow(x, vector)` has the 16 bits at the bottom. The pairs replace the tile, and then go to their panels.
  template <class Narrow>
  void write_pairs(Narrow narrow) {
    const Index pairs = round_up(size_k_, pair_k_step) / 2;
    float* to = group == Lines ? at(0)->pairs : tile_;
    Prefetcher::Run run = prefetcher_.resume();
    for (Index pair = 0; pair < pairs; ++pair) {
      unrolled<vectors>([&](auto j) {
        prefetcher_.step(run);
        const float* from = tile_ + 2 * pair * group + j * width;
        store(to + pair * group + j * width,
              from_bits((narrow(load(from), j) & 0xffffU) ^ (narrow(load(from + group), j) << 16)));
      });
    }
    if constexpr (group != Lines) {
      constexpr Index copied = round_up(Lines, 4);  // whole vectors, whose excess the next pair overwrites
      for (Index line = 0; line < group; line += Lines) {
        float* panel = at(line)->pairs;
        const float* from = tile_ + line;
        for (Index pair = 0; pair + 1 < pairs; ++pair)
          std::memcpy(panel + pair * Lines, from + pair * group, copied * sizeof(float));
        std::memcpy(panel + (pairs - 1) * Lines, from + (pairs - 1) * group, Lines * sizeof(float));
      }
    }
  }

  const PackedMatrix& packed_;
  Span lines_;
  Index block_, k_, size_k_;
  float* tile_;
  Prefetcher prefetcher_;
};

}  // namespace imbrex::tile::cpu
