// A value with its slope, as a lane type. A function that is written for any lanes gives its derivative on these.
#pragma once

#include "imbrex/tile/functions.h"

namespace imbrex::tile {

template <class V>
struct Dual {
  using Mask = decltype(std::declval<V>() < std::declval<V>());
  V value, slope;

  IMBREX_KERNEL Dual(V value, V slope) : value(value), slope(slope) {}

  template <class Constant, class = std::enable_if_t<std::is_convertible_v<Constant, V>>>
  IMBREX_KERNEL Dual(Constant constant) : value(constant), slope(0.F) {}

  // Friends, so that a constant converts to either argument.
  friend IMBREX_KERNEL Dual operator-(Dual x) { return {-x.value, -x.slope}; }
  friend IMBREX_KERNEL Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
  friend IMBREX_KERNEL Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
  friend IMBREX_KERNEL Dual operator*(Dual a, Dual b) { return {a.value * b.value, slope_of_product(a, b)}; }

  friend IMBREX_KERNEL Dual operator/(Dual a, Dual b) {
    const V quotient = a.value / b.value;
    return {quotient, (a.slope - quotient * b.slope) / b.value};
  }

#define IMBREX_DUAL_COMPARISON(symbol) \
  friend IMBREX_KERNEL Mask operator symbol(Dual a, Dual b) { return a.value symbol b.value; }
  IMBREX_DUAL_COMPARISON(==)
  IMBREX_DUAL_COMPARISON(!=)
  IMBREX_DUAL_COMPARISON(<)
  IMBREX_DUAL_COMPARISON(<=)
  IMBREX_DUAL_COMPARISON(>)
  IMBREX_DUAL_COMPARISON(>=)
#undef IMBREX_DUAL_COMPARISON

  friend IMBREX_KERNEL Dual where(Mask condition, Dual yes, Dual no) {
    return {where(condition, yes.value, no.value), where(condition, yes.slope, no.slope)};
  }

  friend IMBREX_KERNEL Dual fma(Dual a, Dual b, Dual c) {
    return {fma(a.value, b.value, c.value), slope_of_product(a, b) + c.slope};
  }

  friend IMBREX_KERNEL auto to_bits(Dual x) { return to_bits(x.value); }
  friend IMBREX_KERNEL Dual max(Dual a, Dual b) { return where(a > b, a, b); }
  friend IMBREX_KERNEL Dual min(Dual a, Dual b) { return where(a < b, a, b); }
  friend IMBREX_KERNEL Dual abs(Dual x) { return {abs(x.value), where(x.value < 0.F, -x.slope, x.slope)}; }
  friend IMBREX_KERNEL Dual floor(Dual x) { return floor(x.value); }
  friend IMBREX_KERNEL Dual exp(Dual x) { return x.through(exp(x.value), exp(x.value)); }
  friend IMBREX_KERNEL Dual log(Dual x) { return x.through(log(x.value), 1.F / x.value); }
  friend IMBREX_KERNEL Dual sqrt(Dual x) { return x.through(sqrt(x.value), 0.5F / sqrt(x.value)); }

  // A constant stays one, even where the function is infinitely steep.
  IMBREX_KERNEL Dual through(V result, V steepness) const {
    return {result, where(slope == 0.F, slope, slope * steepness)};
  }

  IMBREX_KERNEL static V slope_of_product(Dual a, Dual b) { return fma(a.slope, b.value, a.value * b.slope); }
};

}  // namespace imbrex::tile
