#pragma once

#include "imbrex/kernels/vocabulary.h"

namespace imbrex::kernels {

// Turns pairs (a, b) from the two halves of a head. The tables come in halves too, because the formula that
// models write does not make them equal. With the sines swapped and a sign of -1, it is its own backward.
template <class T>
struct Rotary {
  using Operands = List<In<T>, In<T>, In<T>, In<T>, In<T>, In<T>, Out<T>, Out<T>>;
  float sign;

  template <class V>
  IMBREX_KERNEL void operator()(V a, V b, V cos_a, V cos_b, V sin_a, V sin_b, V& turned_a, V& turned_b) const {
    turned_a = fma(b, sin_a * -sign, a * cos_a);
    turned_b = fma(a, sin_b * sign, b * cos_b);
  }
};

}  // namespace imbrex::kernels
