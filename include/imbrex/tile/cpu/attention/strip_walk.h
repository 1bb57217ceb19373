// The sizes of attention's tiles, and a walk down one.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

constexpr Index tile_queries = std::max<Index>(panel_columns, 32);
// Tiles that fit L1 measured slower than these, which stream from L2 and make for fewer, deeper products.
constexpr Index tile_keys = 240;

// A tile has a row for each key, and a lane for each query. Its rows are an odd number of cache lines apart, so that a
// strip of one vector's width spreads over all of L1's sets.
constexpr Index tile_stride = tile_queries + line_floats;
constexpr Index floats_in_tile = tile_keys * tile_stride;

using LaneCounter = LanesCounter<Bits>;

// Walks `width` rows of scores at once, so a per-row value is a vector.
struct StripWalk {
  static constexpr bool can_keep = true;
  Index length;

  struct Cursor {
    using Floats = cpu::Floats;
    Index column;

    Floats load(const float* strip) const { return cpu::load(strip + column * tile_stride); }
    Bits load(LaneCounter counter) const { return counter.at(column); }
    void store(float* strip, Floats x) const { cpu::store(strip + column * tile_stride, x); }
  };

  template <class Visit>
  void each(Visit visit) const {
    Index column = 0;
    for (; column + 2 <= length; column += 2) visit(VectorPairCursor<Cursor>{{column}, {column + 1}});
    if (column < length) visit(Cursor{column});
  }

  // One chain, so that masked keys at the end can be left out without changing a bit.
  template <class Fold, class E>
  Totals<Floats, 1> reduce(Fold fold, const E& value) const {
    Floats total = Fold::identity;
    each([&](auto cursor) {
      const auto next = value.at(cursor);
      if constexpr (std::is_same_v<decltype(cursor), Cursor>) {
        total = fold(total, next);
      } else {
        total = fold(fold(total, next.low), next.high);
      }
    });
    return {{total}};
  }
};

// Computes `exp` for a score less its row's maximum. That is never positive, so fewer instructions will do.
struct ExpBelowMaximum {
  template <class X>
  auto operator()(X x) const {
    if constexpr (is_expression<X>) {
      return elementwise(*this, x);
    } else {
      constexpr float log2_e = 1.44269504F, ln2 = 0.693147181F;
      const X bounded = max(X(-87.3F), x);  // The power of two is zero there, and a NaN passes.
      const X shifted = fma(bounded, X(log2_e), X(exponent_rounder));
      return scaled_exp(shifted, fma(shifted - exponent_rounder, X(-ln2), bounded));
    }
  }
};

}  // namespace imbrex::tile::cpu
