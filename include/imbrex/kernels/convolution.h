// A short convolution of each channel along a sequence. Each tap reads its own shifted view of the input.
#pragma once

#include "imbrex/kernels/vocabulary.h"

namespace imbrex::kernels {

template <class T>
struct FourTaps {
  using Operands = List<In<T>, In<T>, In<T>, In<T>, In<T>, In<T>, In<T>, In<T>, In<T>, Out<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V x0, V w0, V x1, V w1, V x2, V w2, V x3, V w3, V so_far, V& y) const {
    y = fma(x3, w3, fma(x2, w2, fma(x1, w1, fma(x0, w0, so_far))));
  }
};

// The gradient of one tap.
template <class T>
struct SumColumnProducts {
  using Operands = List<In<T>, In<T>, ColumnSum<T>>;

  template <class Row, class Sum>
  IMBREX_KERNEL void operator()(Row a, Row b, Sum totals) const {
    store(totals += a * b);
  }
};

}  // namespace imbrex::kernels
