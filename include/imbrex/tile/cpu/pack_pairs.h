// Packs one whole operand of a product as pairs of 16-bit numbers.
#pragma once

#include <numeric>

#include "imbrex/tile/cpu/balance.h"
#include "imbrex/tile/cpu/pair_kernel.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu {

// What rounding did to each lane in each block of the depth: matrices of the blocks by the lanes.
struct Rounding {
  Index blocks, stride, panel_lanes;
  float* squares;          // the sum of the balanced values' squares
  float* steps;            // the square of the distance between two integers
  float* signal;           // the sum of the squares, each times its step's weight
  std::uint8_t* in_float;  // by panel and block: whether its tiles must not use the pairs

  std::uint8_t& flag(Index lane, Index block) const { return in_float[lane / panel_lanes * blocks + block]; }
};

template <Index Lanes>
class PackedPairs {
 public:
  // Panels are packed in groups that fill whole vectors.
  static constexpr Index group = std::lcm(Lanes, Index{width}), vectors = group / width;

  // Without a balance, the values are bfloat16 already. `sums` is whether `sum_along_depth` will be called.
  PackedPairs(Temporaries& temporaries, Factor factor, Index depth, const Balance* balance, const float* multipliers,
              bool sums)
      : factor_(factor), depth_(depth), balance_(balance), multipliers_(multipliers) {
    const Index blocks = ceil_div(depth, scale_depth), stride = round_up(factor.lanes, group), each = blocks * stride;
    blocks_ = temporaries.take<PairBlock<Lanes>>(each / Lanes);
    auto* floats = temporaries.take<float>(4 * each);
    rounding_ = {
        blocks, stride, Lanes, floats, floats + each, floats + 2 * each, temporaries.take<std::uint8_t>(each / Lanes)};
    sums_ = sums ? floats + 3 * each : nullptr;
    std::fill_n(rounding_.in_float, each / Lanes, 0);
  }

  const Rounding& rounding() const { return rounding_; }
  const Factor& factor() const { return factor_; }
  Index tasks() const { return rounding_.blocks * (rounding_.stride / group); }
  PairBlock<Lanes>* at(Index lane, Index block) const { return blocks_ + lane / Lanes * rounding_.blocks + block; }

  // `tile` has room for a block of a group.
  IMBREX_FLATTEN void pack(Index task, float* tile) const {
    const Place here = place(task), next = place(task + 1);
    const Index padded = round_up(here.depth, padded_depth);
    if (here.lanes < group || here.depth < padded) std::fill_n(tile, padded * group, 0.F);
    stage(factor_.matrix.from(here.k, here.lane), here.depth, here.lanes, tile, group);
    if (sums_ != nullptr) sum(here, tile);

    Lookahead lookahead;
    if (task + 1 < tasks()) lookahead.add(factor_.matrix.from(next.k, next.lane), next.depth, next.lanes);
    for (Index lane = 0; lane < group; lane += Lanes)  // and first, where the pairs will go
      lookahead.add(any({at(here.lane + lane, here.block)->pairs, 0, 1}), 1, padded / 2 * Lanes);
    Floats scales[vectors];
    alignas(64) float steps[group];
    if (balance_ == nullptr) {
      std::fill_n(steps, group, 1.F);
      write_pairs(here, tile, lookahead, [](Floats x, Index /*vector*/) { return to_bits(x) >> 16; });
    } else {
      choose_scales(here, tile, lookahead, scales, steps);
      constexpr float rounder = 12582912.F;  // 1.5 * 2^23 leaves the nearest integer in the low bits
      write_pairs(here, tile, lookahead,
                  [&](Floats x, Index vector) { return to_bits(fma(x, scales[vector], rounder)); });
    }
    for (Index lane = 0; lane < group; lane += Lanes)
      std::copy_n(steps + lane, Lanes, at(here.lane + lane, here.block)->steps);
  }

  void sum_along_depth(float* totals) const {
    for_each_cursor(0, factor_.lanes, [&](auto at) {
      Floats total = at.load(sums_);
      for (Index block = 1; block < rounding_.blocks; ++block)
        total = total + at.load(sums_ + block * rounding_.stride);
      at.store(totals, total);
    });
  }

 private:
  struct Place {
    Index lane, lanes, block, k, depth;
  };

  // In the order of the operand's memory.
  Place place(Index task) const {
    const Index groups = rounding_.stride / group;
    const bool lanes_first = factor_.matrix.column_stride == 1;
    const Index lane = (lanes_first ? task % groups : task / rounding_.blocks) * group;
    const Index block = lanes_first ? task / groups : task % rounding_.blocks, k = block * scale_depth;
    return {lane, std::min(group, factor_.lanes - lane), block, k, std::min(scale_depth, depth_ - k)};
  }

  void sum(const Place& here, const float* tile) const {
    Floats totals[vectors];
    unrolled<vectors>([&](auto j) { totals[j] = 0.F; });
    for (Index k = 0; k < here.depth; ++k)
      unrolled<vectors>([&](auto j) { totals[j] = totals[j] + load(tile + k * group + j * width); });
    unrolled<vectors>([&](auto j) { store(sums_ + here.block * rounding_.stride + here.lane + j * width, totals[j]); });
  }

  // Balances the tile in place. A lane's norm is scaled to just under the square root of 2^31, with room for the
  // rounding, so by Cauchy-Schwarz no sum of products can overflow.
  void choose_scales(const Place& here, float* tile, Lookahead& lookahead, Floats (&scales)[vectors],
                     float* steps) const {
    constexpr float most_norm = 46300.F, most_value = 32767.F, least = 0x1p-40F;  // whose squares are still normal
    Floats squares[vectors], signal[vectors], largest[vectors];
    unrolled<vectors>([&](auto j) { squares[j] = signal[j] = largest[j] = 0.F; });
    Lookahead::Run run = lookahead.resume();
    for (Index k = 0; k < here.depth; ++k) {
      lookahead.step(run);
      lookahead.step(run);
      const Floats multiplier = multipliers_[here.k + k], weight = balance_->weights()[here.k + k];
      unrolled<vectors>([&](auto j) {
        float* at = tile + k * group + j * width;
        const Floats x = load(at) * multiplier, square = x * x;
        store(at, x);
        squares[j] = squares[j] + square;
        signal[j] = fma(square, weight, signal[j]);
        largest[j] = max(abs(x), largest[j]);
      });
    }
    lookahead.pause(run);

    alignas(64) float sizes[group];
    unrolled<vectors>([&](auto j) {
      // The largest value becomes a whole number, which makes constant and binary data exact.
      const Floats whole = min(most_value, most_norm * largest[j] / sqrt(squares[j])) - 0.5F + 0x1p23F - 0x1p23F;
      const Floats step = where(largest[j] > least, largest[j] / whole, 0.F);
      scales[j] = where(largest[j] > least, whole / largest[j], 0.F);
      const Index at = here.block * rounding_.stride + here.lane + j * width;
      store(rounding_.squares + at, squares[j]);
      store(rounding_.signal + at, signal[j]);
      store(rounding_.steps + at, step * step);
      store(steps + j * width, step * balance_->worth());
      store(sizes + j * width, largest[j]);
    });
    for (Index lane = 0; lane < here.lanes; ++lane) {
      if (sizes[lane] > 0 && sizes[lane] <= least) rounding_.flag(here.lane + lane, here.block) = 1;
    }
  }

  // `narrow(x, vector)` has the 16 bits at the bottom. The pairs replace the tile, and then go to their panels.
  template <class Narrow>
  void write_pairs(const Place& here, float* tile, Lookahead& lookahead, Narrow narrow) const {
    const Index pairs = round_up(here.depth, padded_depth) / 2;
    float* to = group == Lanes ? at(here.lane, here.block)->pairs : tile;
    Lookahead::Run run = lookahead.resume();
    for (Index pair = 0; pair < pairs; ++pair) {
      unrolled<vectors>([&](auto j) {
        lookahead.step(run);
        const float* from = tile + 2 * pair * group + j * width;
        store(to + pair * group + j * width,
              from_bits((narrow(load(from), j) & 0xffffU) ^ (narrow(load(from + group), j) << 16)));
      });
    }
    if constexpr (group != Lanes) {
      constexpr Index copied = round_up(Lanes, 4);  // whole vectors, whose excess the next pair overwrites
      for (Index lane = 0; lane < group; lane += Lanes) {
        float* panel = at(here.lane + lane, here.block)->pairs;
        for (Index pair = 0; pair + 1 < pairs; ++pair)
          std::memcpy(panel + pair * Lanes, tile + pair * group + lane, copied * sizeof(float));
        std::memcpy(panel + (pairs - 1) * Lanes, tile + (pairs - 1) * group + lane, Lanes * sizeof(float));
      }
    }
  }

  Factor factor_;
  Index depth_;
  const Balance* balance_;
  const float* multipliers_;
  PairBlock<Lanes>* blocks_;
  Rounding rounding_{};
  float* sums_;
};

}  // namespace imbrex::tile::cpu
