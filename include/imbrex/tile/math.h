// The exponential and what is made of it, for any lane type. The polynomials are minimax fits of relative error.
#pragma once

#include <type_traits>
#include <utility>

#include "imbrex/tile/lane.h"

namespace imbrex::tile {

// Enables a template for a float, or a target's lanes of them.
template <class V>
using IfLanes = std::enable_if_t<std::is_class_v<V> || std::is_same_v<V, float>, decltype(to_bits(std::declval<V>()))>;

template <class V>
IMBREX_KERNEL V polynomial(V /*x*/, float constant) {
  return constant;
}

// The coefficients run from the constant upwards.
template <class V, class... Higher>
IMBREX_KERNEL V polynomial(V x, float constant, Higher... higher) {
  return fma(polynomial(x, higher...), x, V(constant));
}

// Adding 1.5 * 2^23 rounds to an integer n, and leaves the exponent field of 2^(n-1) in the low bits.
constexpr float exponent_rounder = 12582912.F + 126.F;

// 2^n e^rest, where `shifted` is that sum for n, and |rest| is at most half of log 2.
template <class V>
IMBREX_KERNEL V scaled_exp(V shifted, V rest) {
  const V doubled = polynomial(rest, 2.F, 1.99999941F, 0.999982964F, 0.333352752F, 0.083796218F, 0.016580577F);
  return doubled * from_bits(to_bits(shifted) << 23);
}

// Within 2.5e-7, and exactly 1 at 0. Results under 3e-38 become zero, because subnormals are slow.
template <class V, class = IfLanes<V>>
IMBREX_KERNEL V exp(V x) {
  constexpr float log2_e = 1.44269504F, ln2_high = 0.693359375F, ln2_low = -2.12194440e-4F;
  constexpr float rounder = exponent_rounder;
  const V bounded = min(V(88.8F), x);
  const V shifted = fma(bounded, V(log2_e), V(rounder));
  const V n = shifted - rounder;
  const V rest = fma(n, V(-ln2_low), fma(n, V(-ln2_high), bounded));
  return where(x < -86.5F, V(0.F), scaled_exp(shifted, rest));
}

// 1 / (1 + e^-x) and its derivative. Neither overflows, nor cancels in the tails.
template <class V>
IMBREX_KERNEL Pair<V> logistic(V x) {
  const V decay = exp(-abs(x));
  const V upper = 1.F / (1.F + decay);
  const V lower = decay * upper;
  return {where(x < 0.F, lower, upper), lower * upper};
}

// The standard normal distribution function and its density, from one exponential. Unlike 1 + erf,
// the lower tail keeps its relative accuracy.
template <class V>
IMBREX_KERNEL Pair<V> standard_normal(V x) {
  const V bell = exp(x * x * -0.5F);
  const V t = 1.F / fma(abs(x), V(0.3F), V(1.F));
  const V tail = bell * t *
                 polynomial(t, 0.119624543F, 0.120826288F, 0.0994652263F, 0.130032093F, -0.0564491237F, 0.209345358F,
                            -0.158933147F, 0.0360887027F);
  return {where(x < 0.F, tail, 1.F - tail), bell * 0.398942280F};
}

}  // namespace imbrex::tile
