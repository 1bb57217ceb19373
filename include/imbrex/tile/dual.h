// A value with its slope, as a lane type. A function that is written for any lanes gives its derivative on these.
#pragma once

#include "imbrex/tile/functions.h"

namespace imbrex::tile {

template <class V>
struct Dual {
  using Mask = decltype(std::declval<V>() < std::declval<V>());
  using Bits = decltype(to_bits(std::declval<V>()));
  V value, slope;

  Dual() = default;
  IMBREX_KERNEL Dual(V value, V slope) : value(value), slope(slope) {}

  template <class Constant, class = std::enable_if_t<std::is_convertible_v<Constant, V>>>
  IMBREX_KERNEL Dual(Constant constant) : value(constant), slope(0.F) {}

  // Friends, so that a constant converts to either argument.
  friend IMBREX_KERNEL Dual operator-(Dual x) { return {-x.value, -x.slope}; }
  friend IMBREX_KERNEL Dual operator+(Dual a, Dual b) { return {a.value + b.value, a.slope + b.slope}; }
  friend IMBREX_KERNEL Dual operator-(Dual a, Dual b) { return {a.value - b.value, a.slope - b.slope}; }
  friend IMBREX_KERNEL Dual operator*(Dual a, Dual b) { return {a.value * b.value, slope_of_product(a, b)}; }

  friend IMBREX_KERNEL Dual operator/(Dual a, Dual b) {
    const V quotient = a.value / b.value, change = a.slope - chain(b.slope, quotient);
    return {quotient, where(change == 0.F, change, change / b.value)};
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

  // Every lane type declares this, but calling it would drop the slope unnoticed.
  friend IMBREX_KERNEL Bits to_bits(Dual x) {
    static_assert(!std::is_same_v<V, V>, "the bits of a float have no derivative");
    return to_bits(x.value);
  }
  friend IMBREX_KERNEL Bits bits_of_whole(Dual x) { return to_bits(x.value); }

  // At a kink the slope is the mean of the two sides', as in PyTorch.
  friend IMBREX_KERNEL Dual max(Dual a, Dual b) { return either(a > b, a, b); }
  friend IMBREX_KERNEL Dual min(Dual a, Dual b) { return either(a < b, a, b); }
  friend IMBREX_KERNEL Dual abs(Dual x) { return {abs(x.value), max(x, -x).slope}; }

  friend IMBREX_KERNEL Dual floor(Dual x) { return floor(x.value); }
  friend IMBREX_KERNEL Dual exp(Dual x) { return x.through(exp(x.value), exp(x.value)); }
  friend IMBREX_KERNEL Dual expm1(Dual x) { return x.through(expm1(x.value), exp(x.value)); }
  friend IMBREX_KERNEL Dual log(Dual x) { return x.through(log(x.value), 1.F / x.value); }
  friend IMBREX_KERNEL Dual log1p(Dual x) { return x.through(log1p(x.value), 1.F / (x.value + 1.F)); }
  friend IMBREX_KERNEL Dual sqrt(Dual x) { return x.through(sqrt(x.value), 0.5F / sqrt(x.value)); }

  friend IMBREX_KERNEL Dual pow_lanes(Dual base, Dual exponent) {
    const V result = pow_lanes(base.value, exponent.value);
    const V by_base = chain(exponent.value, pow_lanes(base.value, exponent.value - 1.F));
    const V by_exponent = where(base.value == 0.F, V(0.F), result * log(base.value));
    return {result, chain(base.slope, by_base) + chain(exponent.slope, by_exponent)};
  }

  // These two are smooth at zero, though they are computed from abs.
  friend IMBREX_KERNEL Pair<Dual> logistic(Dual x) {
    const Pair<V> at = logistic(x.value);
    return {x.through(at.first, at.second), x.through(at.second, at.second * (1.F - 2.F * at.first))};
  }

  friend IMBREX_KERNEL Pair<Dual> standard_normal(Dual x) {
    const Pair<V> at = standard_normal(x.value);
    return {x.through(at.first, at.second), x.through(at.second, chain(at.second, -x.value))};
  }

  // The chain rule's product. A constant stays one, even where the function is infinitely steep.
  IMBREX_KERNEL static V chain(V slope, V steepness) { return where(slope == 0.F, slope, slope * steepness); }

  IMBREX_KERNEL Dual through(V result, V steepness) const { return {result, chain(slope, steepness)}; }

  IMBREX_KERNEL static V slope_of_product(Dual a, Dual b) { return chain(a.slope, b.value) + chain(b.slope, a.value); }

  IMBREX_KERNEL static Dual either(Mask is_first, Dual a, Dual b) {
    const Dual chosen = where(is_first, a, b);
    return {chosen.value, where(a.value == b.value, (a.slope + b.slope) * 0.5F, chosen.slope)};
  }
};

// A cast passes the slope straight through, as in PyTorch.
template <class Half, class V>
IMBREX_KERNEL Dual<V> round_to_format(Half format, Dual<V> x) {
  return {round_to_format(format, x.value), x.slope};
}

}  // namespace imbrex::tile
