// Rows chosen by index. An index below zero stands for no row.
#pragma once

#include "imbrex/kernels/vocabulary.h"

namespace imbrex::kernels {

template <class T>
struct GatherRows {
  using Operands = List<Out<T>, PerRow<Index>, Table<T>>;

  template <class Result, class Rows>
  IMBREX_KERNEL void operator()(Result y, Index index, Rows table) const {
    index < 0 ? store(y = 0.F) : store(y = table[index]);
  }
};

// Sums a linked list of rows, in its order: an embedding's gradient, with no atomics and no pass to clear it.
template <class T>
struct SumLinkedRows {
  using Operands = List<Out<T>, PerRow<Index>, Table<Index>, Table<T>>;

  template <class Result, class Links, class Rows>
  IMBREX_KERNEL void operator()(Result y, Index first, Links next, Rows table) const {
    if (first < 0) return store(y = 0.F);
    const auto total = readable(y);
    store(total = table[first]);
    for (Index index = next[first][0]; index >= 0; index = next[index][0]) store(total += table[index]);
  }
};

// 1 for a row that holds anything but zeros, NaN included.
template <class T>
struct IsLive {
  using Operands = List<In<T>, PerRowOut<float>>;

  template <class Row>
  IMBREX_KERNEL void operator()(Row x, float& live) const {
    live = x[0] != 0.F ? 1.F : row_max(where(x == 0.F, 0.F, 1.F));
  }
};

}  // namespace imbrex::kernels
