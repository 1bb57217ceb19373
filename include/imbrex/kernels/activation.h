// Each activation gives its value and its slope. The compiler drops the one that a kernel does not use.
#pragma once

#include "imbrex/kernels/vocabulary.h"

namespace imbrex::kernels {

template <class V>
struct Activated {
  V value, slope;
};

struct Gelu {
  template <class V>
  IMBREX_KERNEL static Activated<V> at(V x) {
    const auto [distribution, density] = standard_normal(x);
    return {x * distribution, fma(x, density, distribution)};
  }
};

// (1 + tanh u) / 2 is the logistic function of 2u.
struct GeluTanh {
  template <class V>
  IMBREX_KERNEL static Activated<V> at(V x) {
    constexpr float linear = 1.59576912F, cubic = linear * 0.044715F;  // 2 sqrt(2 / pi)
    const V square = min(V(1e4F), x * x);  // the gate has long saturated, and infinity times zero is NaN
    const auto [gate, gate_slope] = logistic(x * fma(square, V(cubic), V(linear)));
    return {x * gate, fma(x * gate_slope, fma(square, V(3 * cubic), V(linear)), gate)};
  }
};

struct Silu {
  template <class V>
  IMBREX_KERNEL static Activated<V> at(V x) {
    const auto [gate, gate_slope] = logistic(x);
    return {x * gate, fma(x, gate_slope, gate)};
  }
};

template <class T, class Function>
struct Activate {
  using Operands = List<In<T>, Out<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V x, V& y) const {
    y = Function::at(x).value;
  }
};

// The backward kernels also give the forward value again, for a next layer that did not save it.
template <class T, class Function>
struct ActivateBackward {
  using Operands = List<In<T>, In<T>, Out<T>, Out<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V dy, V x, V& y, V& dx) const {
    const auto [value, slope] = Function::at(x);
    y = value;
    dx = dy * slope;
  }
};

// SwiGLU and GeGLU.
template <class T, class Function>
struct Gate {
  using Operands = List<In<T>, In<T>, Out<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V x, V gain, V& y) const {
    y = Function::at(x).value * gain;
  }
};

template <class T, class Function>
struct GateBackward {
  using Operands = List<In<T>, In<T>, In<T>, Out<T>, Out<T>, Out<T>>;

  template <class V>
  IMBREX_KERNEL void operator()(V dy, V x, V gain, V& y, V& dgain, V& dx) const {
    const auto [value, slope] = Function::at(x);
    y = value * gain;
    dgain = dy * value;
    dx = dy * gain * slope;
  }
};

}  // namespace imbrex::kernels
