#pragma once

#include "imbrex/kernels/vocabulary.h"

namespace imbrex::kernels {

template <class T>
struct Copy {
  using Operands = List<In<T>, Out<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V x, V& y) const {
    y = x;
  }
};

template <class T>
struct Fill {
  using Operands = List<Out<T>>;
  float value;

  template <class V>
  IMBREX_KERNEL void operator()(V& y) const {
    y = value;
  }
};

template <class T>
struct Add {
  using Operands = List<In<T>, In<T>, Out<T>>;
  float alpha = 1.F;

  template <class V>
  IMBREX_KERNEL void operator()(V a, V b, V& sum) const {
    sum = fma(b, V(alpha), a);
  }
};

template <class T>
struct Mul {
  using Operands = List<In<T>, In<T>, Out<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V a, V b, V& product) const {
    product = a * b;
  }
};

template <class T>
struct Div {
  using Operands = List<In<T>, In<T>, Out<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V a, V b, V& quotient) const {
    quotient = a / b;
  }
};

template <class T>
struct SumRows {
  using Operands = List<In<T>, PerRowOut<T>>;

  template <class Row>
  IMBREX_KERNEL void operator()(Row x, float& total) const {
    total = row_sum(x);
  }
};

template <class T>
struct SumColumns {
  using Operands = List<In<T>, ColumnSum<T>>;

  template <class Row, class Sum>
  IMBREX_KERNEL void operator()(Row x, Sum totals) const {
    store(totals += x);
  }
};

// A GEMM's epilogue when there is nothing more to do.
struct NoEpilogue {
  using Operands = List<>;
};

}  // namespace imbrex::kernels
