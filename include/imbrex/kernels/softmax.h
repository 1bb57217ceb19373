#pragma once

#include "imbrex/kernels/vocabulary.h"

namespace imbrex::kernels {

template <class T>
struct Softmax {
  using Operands = List<In<T>, Scratch, Out<T>>;

  template <class Row, class Spare, class Result>
  IMBREX_KERNEL void operator()(Row x, Spare spare, Result y) const {
    const auto weights = keep(spare, exp(x - row_max(x)));
    store(y = weights * (1.F / row_sum(weights)));
  }
};

template <class T>
struct SoftmaxBackward {
  using Operands = List<In<T>, In<T>, Out<T>>;

  template <class Row, class Result>
  IMBREX_KERNEL void operator()(Row dy, Row y, Result dx) const {
    store(dx = y * (dy - row_sum(dy * y)));
  }
};

}  // namespace imbrex::kernels
