// Triton's arithmetic on one element. What takes a float has no branch and no call, so loops of it are vectorised.
#pragma once

#include "imbrex/tile/functions.h"
#include "jit/triton/numbers.h"

namespace imbrex::triton {

using std::ceil;
using std::floor;
using std::fma;
using std::fmod;
using std::sqrt;

template <class T>
T negate(T x) {
  if constexpr (std::is_integral_v<T>) return static_cast<T>(0 - static_cast<Bits<T>>(x));
  return -x;
}

template <class T>
T abs(T x) {
  if constexpr (std::is_floating_point_v<T>) {
    return std::fabs(x);
  } else {
    return where(x < 0, negate(x), x);
  }
}

// These pass over a NaN, and the next two return it.
template <class T>
T maximum(T a, T b) {
  return where(std::isnan(b), a, where(a > b, a, b));
}
template <class T>
T minimum(T a, T b) {
  return where(std::isnan(b), a, where(a < b, a, b));
}
template <class T>
T maximum_or_nan(T a, T b) {
  return where(std::isnan(a), a, where(a > b, a, b));
}
template <class T>
T minimum_or_nan(T a, T b) {
  return where(std::isnan(a), a, where(a < b, a, b));
}

// Masked lanes often divide by zero, which must not trap. Doubles divide 32-bit integers exactly, and in vectors.
template <class T>
T divide(T a, T b) {
  const bool negates = std::is_signed_v<T> && b == static_cast<T>(-1);
  const T divisor = where(negates | (b == 0), T{1}, b);
  using Wide = std::conditional_t<sizeof(T) < 8, f64, T>;
  return where(negates, negate(a), static_cast<T>(static_cast<Wide>(a) / static_cast<Wide>(divisor)));
}

template <class T>
T modulo(T a, T b) {
  return static_cast<T>(a - static_cast<Bits<T>>(divide(a, b)) * static_cast<Bits<T>>(b));
}

// A shift by the width or more leaves nothing but the sign.
template <class T>
T shift_left(T x, T count) {
  return where(count < 8 * sizeof(T), static_cast<T>(x << (count & (8 * sizeof(T) - 1))), T{0});
}

template <class T>
T shift_right(T x, T count) {
  constexpr Bits<T> last = 8 * sizeof(T) - 1;
  const auto shifted = static_cast<T>(x >> minimum(static_cast<Bits<T>>(count), last));
  return std::is_signed_v<T> ? shifted : where(static_cast<Bits<T>>(count) > last, T{0}, shifted);
}

template <class T>
T mulhi(T a, T b) {
  using Signed = std::conditional_t<sizeof(T) < 8, i64, __int128_t>;
  using Wide = std::conditional_t<std::is_signed_v<T>, Signed, std::conditional_t<sizeof(T) < 8, u64, __uint128_t>>;
  return static_cast<T>(static_cast<Wide>(a) * static_cast<Wide>(b) >> 8 * sizeof(T));
}

template <class T>
T rsqrt(T x) {
  return 1 / std::sqrt(x);
}

// A float of class type gets the tile language's logarithm, where a plain one gets the C library's.
// This has a namespace of its own, so that the calls there find nothing here.
namespace scalar {
struct Lane {
  f32 x;

  Lane(f32 x) : x(x) {}
  operator f32() const { return x; }
};
}  // namespace scalar

inline f32 exp(f32 x) { return tile::exp(x); }
inline f32 expm1(f32 x) { return tile::expm1(x); }
inline f32 erf(f32 x) { return tile::erf(x); }
inline f32 tanh(f32 x) { return tile::tanh(x); }
inline f32 log(f32 x) { return tile::log(scalar::Lane(x)); }
inline f32 log1p(f32 x) { return tile::log1p(scalar::Lane(x)); }

// Exact at whole numbers. As in `exp`, results under 3e-38 become zero.
inline f32 exp2(f32 x) {
  const f32 bounded = tile::min(128.25F, x), shifted = bounded + tile::exponent_rounder;
  const f32 rest = (bounded - (shifted - tile::exponent_rounder)) * 0.693147181F;
  return where(x < -125.F, 0.F, tile::scaled_exp(shifted, rest));
}

// Exact at powers of two, which the product alone is not.
inline f32 log2(f32 x) {
  const f32 rough = log(x) * 1.44269504F;
  return where((tile::to_bits(x) & 0x7fffffU) == 0, std::rint(rough), rough);
}

// sin(x + quarters pi / 2). Half turns are taken off in double precision, since positions reach into the millions.
inline f32 shifted_sine(f32 x, f64 quarters) {
  const f64 turns = std::rint(x * 0.3183098861837907 + quarters / 2);
  const auto rest = static_cast<f32>(x - (turns - quarters / 2) * 3.141592653589793);
  const f32 sine = tile::sin(tile::clamp(rest, -2.F, 2.F));
  return where(static_cast<f32>(turns - 2 * std::floor(turns / 2)) == 0, sine, -sine);
}

inline f32 sin(f32 x) { return shifted_sine(x, 0); }
inline f32 cos(f32 x) { return shifted_sine(x, 1); }

inline f64 exp(f64 x) { return std::exp(x); }
inline f64 exp2(f64 x) { return std::exp2(x); }
inline f64 expm1(f64 x) { return std::expm1(x); }
inline f64 erf(f64 x) { return std::erf(x); }
inline f64 tanh(f64 x) { return std::tanh(x); }
inline f64 log(f64 x) { return std::log(x); }
inline f64 log1p(f64 x) { return std::log1p(x); }
inline f64 log2(f64 x) { return std::log2(x); }
inline f64 sin(f64 x) { return std::sin(x); }
inline f64 cos(f64 x) { return std::cos(x); }

}  // namespace imbrex::triton
