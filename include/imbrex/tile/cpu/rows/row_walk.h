// How the CPU passes along one row of adjacent elements.
#pragma once

#include <algorithm>

#include "imbrex/tile/cpu/cursor.h"
#include "imbrex/tile/cpu/shuffle.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

struct RowWalk {
  static constexpr bool can_keep = true;
  Index length;

  template <class Visit>
  void each(Visit visit) const {
    for_each_wide_cursor(0, length, visit);
  }

  template <class Pointer, class E>
  void scan(Pointer to, const E& value) const {
    float carried = 0;
    for_each_cursor(0, length, [&](auto cursor) {
      const Floats sums = running_sums(stored_lanes(value, cursor)) + carried;
      cursor.store(to, sums);
      carried = sums.raw[width - 1];
    });
  }

  template <class Pointer>
  Floats gather(Pointer row, Bits columns) const {
    isa::Floats x = {};
    for (int lane = 0; lane < width; ++lane) x[lane] = columns.raw[lane] < length ? row[columns.raw[lane]] : 0.F;
    return x;
  }

  template <class Pointer>
  VectorPair<Floats> gather(Pointer row, VectorPair<Bits> columns) const {
    return {gather(row, columns.low), gather(row, columns.high)};
  }

  // Folds block by block, so that rounding error grows slowly with the length, and within a block
  // on several chains, so that no addition waits for the one before.
  template <class Fold, class... E>
  Totals<float, sizeof...(E)> reduce(Fold fold, const E&... values) const {
    constexpr int count = sizeof...(E), chains = count == 1 ? 2 : 1;
    constexpr Index step = Index{2} * chains * width, block = 32 * step;
    const auto merge = [&](auto& into, const auto& next) {
      for (int i = 0; i < count; ++i) into.values[i] = fold(into.values[i], next.values[i]);
    };
    const auto at = [&](auto cursor) {
      return Totals<typename decltype(cursor)::Floats, count>{{cursor.inside_or(values.at(cursor), Fold::identity)...}};
    };

    using Partial = Totals<VectorPair<Floats>, count>;
    const Partial nothing{{(static_cast<void>(values), Fold::identity)...}};
    Partial pairs = nothing;
    const Index unrolled = length / step * step;
    for (Index column = 0; column < unrolled;) {
      Partial partial[chains];
      for (Partial& chain : partial) chain = nothing;
      for (const Index end = std::min(unrolled, column + block); column < end; column += step) {
#pragma GCC unroll 2
        for (Index chain = 0; chain < chains; ++chain)
          merge(partial[chain], at(WideCursor(column + chain * 2 * width)));
      }
      for (int chain = 1; chain < chains; ++chain) merge(partial[0], partial[chain]);
      merge(pairs, partial[0]);
    }
    Totals<Floats, count> total;
    for (int i = 0; i < count; ++i) total.values[i] = fold(pairs.values[i].low, pairs.values[i].high);
    for (Index column = unrolled; column < length; column += width)
      merge(total, at(Cursor<false>{column, lanes_from(column, length)}));

    Totals<float, count> result{};
    for (int i = 0; i < count; ++i) result.values[i] = fold_lanes(fold, total.values[i]);
    return result;
  }
};

}  // namespace imbrex::tile::cpu
