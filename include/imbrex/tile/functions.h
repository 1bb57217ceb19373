// The rest of the usual mathematics, and casts, for any lane type. The polynomials are Taylor's.
#pragma once

#include "imbrex/tile/half.h"

namespace imbrex::tile {

template <class V>
using IfVector = std::enable_if_t<std::is_class_v<V>, IfLanes<V>>;

#define IMBREX_COMPOUND_OPERATOR(compound, symbol)             \
  template <class V, class Other, class = IfVector<V>>         \
  IMBREX_KERNEL V& operator compound(V & x, const Other & y) { \
    return x = x symbol y;                                     \
  }
IMBREX_COMPOUND_OPERATOR(+=, +)
IMBREX_COMPOUND_OPERATOR(-=, -)
IMBREX_COMPOUND_OPERATOR(*=, *)
IMBREX_COMPOUND_OPERATOR(/=, /)
#undef IMBREX_COMPOUND_OPERATOR

// Chooses by one condition for all the lanes.
template <class A, class B, class V = decltype(std::declval<A>() + std::declval<B>()), class = IfVector<V>>
IMBREX_KERNEL V where(bool condition, A yes, B no) {
  return condition ? V(yes) : V(no);
}

template <class V, class Low, class High, class = IfLanes<V>>
IMBREX_KERNEL V clamp(V x, Low low, High high) {
  return where(x < low, V(low), where(x > high, V(high), x));
}

template <class V, class = IfLanes<V>>
IMBREX_KERNEL V floor(V x) {
  constexpr float all_whole = 0x1p23F;  // from here on, so adding it rounds
  const V shift = where(x < 0.F, V(-all_whole), V(all_whole)), nearest = x + shift - shift;
  return where(abs(x) < all_whole, where(nearest > x, nearest - 1.F, nearest), x);
}

template <class V, class = IfLanes<V>>
IMBREX_KERNEL V rsqrt(V x) {
  return 1.F / sqrt(x);
}

template <class V, class = IfLanes<V>>
IMBREX_KERNEL V sigmoid(V x) {
  return logistic(x).first;
}

// Writes x as 2^n m, with m between the roots of 1/2 and 2, and returns n log 2 + 2 artanh((m - 1) / (m + 1)).
template <class V, class = IfVector<V>>
IMBREX_KERNEL V log(V x) {
  constexpr std::uint32_t root_of_half = 0x3f3504f3U, one = 0x3f800000U;
  const auto is_subnormal = x < 0x1p-126F;
  const auto bits = to_bits(where(is_subnormal, x * 0x1p23F, x)) + (one - root_of_half);
  const V n = from_bits((bits >> 23) ^ 0x4b000000U) - where(is_subnormal, V(0x1p23F + 150.F), V(0x1p23F + 127.F));
  const V m = from_bits((bits & 0x7fffffU) + root_of_half), s = (m - 1.F) / (m + 1.F);
  const V result = fma(n, V(0.693147181F), s * polynomial(s * s, 2.F, 2.F / 3, 2.F / 5, 2.F / 7, 2.F / 9));
  const V not_a_number = from_bits(0x7fc00000U);
  return where(x > 0.F, where(x < infinity, result, x), where(x == 0.F, V(-infinity), not_a_number));
}

// log(1 + x). The quotient makes up for what rounding the sum has lost.
template <class V, class = IfLanes<V>>
IMBREX_KERNEL V log1p(V x) {
  const V sum = x + 1.F;
  return where(sum == 1.F, x, log(sum) * where(x < 0x1p24F, x / (sum - 1.F), V(1.F)));
}

// e^x - 1, by its series where the difference would cancel.
template <class V, class = IfLanes<V>>
IMBREX_KERNEL V expm1(V x) {
  const V series =
      polynomial(x, 1.F, 1.F / 2, 1.F / 6, 1.F / 24, 1.F / 120, 1.F / 720, 1.F / 5040, 1.F / 40320, 1.F / 362880);
  return where(abs(x) < 0.7F, x * series, exp(x) - 1.F);
}

// `pow` of two arguments of one type, which dual numbers overload.
template <class V>
IMBREX_KERNEL V pow_lanes(V base, V exponent) {
  return where(exponent == 0.F, V(1.F), exp(exponent * log(base)));
}

// The base must not be negative.
template <class A, class B, class V = decltype(std::declval<A>() * std::declval<B>()), class = IfLanes<V>>
IMBREX_KERNEL V pow(A base, B exponent) {
  return pow_lanes(V(base), V(exponent));
}

template <class V, class = IfLanes<V>>
IMBREX_KERNEL V tanh(V x) {
  const V decay = exp(abs(x) * -2.F), size = (1.F - decay) / (1.F + decay);
  const V near_zero = x * polynomial(x * x, 1.F, -1.F / 3, 2.F / 15, -17.F / 315, 62.F / 2835, -1382.F / 155925);
  return where(abs(x) < 0.35F, near_zero, where(x < 0.F, -size, size));
}

template <class V, class = IfLanes<V>>
IMBREX_KERNEL V erf(V x) {
  const V size = 1.F - 2.F * standard_normal(abs(x) * -1.41421356F).first;
  const V series = polynomial(x * x, 1.F, -1.F / 3, 1.F / 10, -1.F / 42, 1.F / 216, -1.F / 1320);
  return where(abs(x) < 0.5F, x * 1.12837917F * series, where(x < 0.F, -size, size));
}

// sin(x + quarters pi / 2). The first two parts of pi are so short that their products are exact up to |x| = 10^4.
template <class V>
IMBREX_KERNEL V shifted_sine(V x, float quarters) {
  const V turns = floor(fma(x, V(0.318309886F), V(0.5F + quarters / 2))), n = turns - quarters / 2;
  const V rest = fma(n, V(-1.50995799e-7F), fma(n, V(-9.67502594e-4F), fma(n, V(-3.140625F), x)));
  const V sine = rest * polynomial(rest * rest, 1.F, -1.F / 6, 1.F / 120, -1.F / 5040, 1.F / 362880, -2.50521084e-8F,
                                   1.60590438e-10F);
  return where(floor(turns * 0.5F) * 2.F == turns, sine, -sine);
}

template <class V, class = IfLanes<V>>
IMBREX_KERNEL V sin(V x) {
  return shifted_sine(x, 0.F);
}

template <class V, class = IfLanes<V>>
IMBREX_KERNEL V cos(V x) {
  return shifted_sine(x, 1.F);
}

template <class V, class = void>
constexpr bool holds_floats = false;
template <class V>
constexpr bool holds_floats<V, std::void_t<IfLanes<V>>> = true;

template <class V, class = void>
constexpr bool holds_integers = false;
template <class V>
constexpr bool holds_integers<V, std::void_t<decltype(from_bits(std::declval<V>()))>> = std::is_class_v<V>;

// The nearest number of a 16-bit format, as a float.
template <class Half, class V>
IMBREX_KERNEL V round_to_format(Half /*format*/, V x) {
  return Half::widen(Half::narrow(x));
}

// The bits of a whole number, which has no derivative for them to lose.
template <class V>
IMBREX_KERNEL auto bits_of_whole(V x) {
  return to_bits(x);
}

// Casts to float, or to std::uint32_t by cutting off the fraction. A 16-bit format rounds, and gives a float.
template <class To, class V>
IMBREX_KERNEL auto cast_lanes(V x) {
  constexpr bool to_integers = std::is_same_v<To, std::uint32_t>;
  constexpr bool to_halves = std::is_same_v<To, BFloat16> || std::is_same_v<To, Float16>;
  static_assert(to_integers || to_halves || std::is_same_v<To, float>,
                "cast goes to float, std::uint32_t, BFloat16 or Float16");
  // A number under 2^23 is the last bits of its sum with 2^23, so both ways take 16 bits at a time.
  constexpr std::uint32_t magic = 0x4b000000U;
  if constexpr (to_halves) {
    return round_to_format(To{}, cast_lanes<float>(x));
  } else if constexpr (std::is_arithmetic_v<V>) {
    return static_cast<To>(x);
  } else if constexpr (to_integers ? holds_integers<V> : holds_floats<V>) {
    return x;
  } else if constexpr (holds_integers<V>) {
    return (from_bits((x >> 16) ^ magic) - 0x1p23F) * 0x1p16F + (from_bits((x & 0xffffU) ^ magic) - 0x1p23F);
  } else if constexpr (holds_floats<V>) {
    const V high = floor(x * 0x1p-16F), low = floor(x - high * 0x1p16F);
    return (bits_of_whole(high + 0x1p23F) << 16) + (bits_of_whole(low + 0x1p23F) ^ magic);
  } else {
    return cast_lanes<To>(where(x, 1.F, 0.F));
  }
}

}  // namespace imbrex::tile
