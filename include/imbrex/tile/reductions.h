// Reduces a row to one value in one pass, or a tile to a tile of one column.
#pragma once

#include "imbrex/tile/row.h"

namespace imbrex::tile {

template <class T, int Count>
struct Totals {
  T values[Count];
};

struct SumFold {
  static constexpr float identity = 0.F;
  template <class V>
  IMBREX_KERNEL V operator()(V total, V next) const {
    return total + next;
  }
};

// Passes over NaN, which a softmax meets again in its sum.
struct MaxFold {
  static constexpr float identity = -infinity;
  template <class V>
  IMBREX_KERNEL V operator()(V total, V next) const {
    return max(next, total);
  }
};

template <class Fold, class E>
IMBREX_KERNEL auto row_fold(Fold fold, E value) {
  static_assert(is_expression<E>, "a reduction takes a row or a tile, and this is one number");
  if constexpr (is_tile<E>) {
    return fold_by_rows(fold, value);
  } else {
    return value.walk.reduce(fold, value).values[0];
  }
}

template <class E>
IMBREX_KERNEL auto row_sum(E value) {
  return row_fold(SumFold{}, value);
}

template <class E>
IMBREX_KERNEL auto row_max(E value) {
  return row_fold(MaxFold{}, value);
}

template <class E>
IMBREX_KERNEL auto row_min(E value) {
  return -row_max(-value);
}

// The first column that holds the largest value: an Index, or for a tile a column of floats.
template <class E>
IMBREX_KERNEL auto row_argmax(E value) {
  const auto is_top = value == row_max(value);
  const auto first_from = [&](std::uint32_t start) {
    return row_min(where(is_top, cast<float>(columns_of(value) - start), infinity));
  };
  const auto first = first_from(0);
  if constexpr (is_tile<E>) {
    return first;
  } else {
    if (first < 0x1p24F) return static_cast<Index>(first);
    if (first == infinity) return Index{0};                      // all are NaN
    const auto start = static_cast<std::uint32_t>(first - 256);  // a float has rounded so late a column
    return start + static_cast<Index>(first_from(start));
  }
}

template <class E>
IMBREX_KERNEL float row_length([[maybe_unused]] E value) {
  if constexpr (is_tile<E>) {
    return E::columns;
  } else {
    return static_cast<float>(value.walk.length);
  }
}

template <class E>
IMBREX_KERNEL auto row_mean(E value) {
  return row_sum(value) / row_length(value);
}

template <class A, class B>
IMBREX_KERNEL Pair<float> row_means(A a, B b) {
  const auto totals = a.walk.reduce(SumFold{}, a, b);
  return {totals.values[0] / row_length(a), totals.values[1] / row_length(a)};
}

}  // namespace imbrex::tile
