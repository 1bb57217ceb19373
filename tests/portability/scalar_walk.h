// The least that a target must supply, with one float for a lane.
#pragma once

#include "imbrex/tile/row.h"

namespace imbrex::scalar {

struct Cursor {
  using Floats = float;
  Index column;

  float load(const float* row) const { return row[column]; }
  std::uint32_t load(tile::Counter counter) const {
    return counter.first + static_cast<std::uint32_t>(column) * counter.step;
  }
  void store(float* row, float x) const { row[column] = x; }
};

struct Walk {
  static constexpr bool can_keep = true;
  Index length;

  template <class Visit>
  void each(Visit visit) const {
    for (Index column = 0; column < length; ++column) visit(Cursor{column});
  }

  template <class Fold, class... E>
  tile::Totals<float, sizeof...(E)> reduce(Fold fold, const E&... values) const {
    return {{fold_row(fold, values)...}};
  }

  template <class Fold, class E>
  float fold_row(Fold fold, const E& value) const {
    float total = Fold::identity;
    each([&](Cursor cursor) { total = fold(total, value.at(cursor)); });
    return total;
  }
};

}  // namespace imbrex::scalar
