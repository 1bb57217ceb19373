// The functions of libdevice that neither math.h nor the C++ library has. Most take one element at a time.
#pragma once

#include <cfenv>

#include "jit/triton/math.h"

namespace imbrex::triton {

// Calls `function` under a rounding mode. Volatile copies keep the compiler from moving it out.
template <class Function, class... T>
auto rounding(int mode, Function function, T... x) {
  std::fesetround(mode);
  const volatile auto result = [&](volatile T... held) { return function(T{held}...); }(x...);
  std::fesetround(FE_TONEAREST);
  return result;
}

inline constexpr auto add = [](auto a, auto b) { return a + b; };
inline constexpr auto sub = [](auto a, auto b) { return a - b; };
inline constexpr auto mul = [](auto a, auto b) { return a * b; };
inline constexpr auto div = [](auto a, auto b) { return a / b; };
inline constexpr auto rcp = [](auto x) { return 1 / x; };
inline constexpr auto rcbrt = [](auto x) { return 1 / std::cbrt(x); };
inline constexpr auto saturate = [](f32 x) { return minimum(maximum(x, 0.F), 1.F); };
inline constexpr auto rounded = [](auto like, long double x) { return static_cast<decltype(like)>(x); };
inline constexpr auto exp10 = [](auto x) { return rounded(x, std::pow(10.0, x)); };
inline constexpr auto norm = [](auto x, auto... y) {
  return rounded(x, std::sqrt(((1.L * x * x) + ... + (1.L * y * y))));
};
inline constexpr auto rnorm = [](auto... x) { return 1 / norm(x...); };

constexpr long double pi = 3.14159265358979323846L;

// The argument is brought to a quarter turn exactly, so that the zeros are exact.
inline long double sine_of_half_turns(long double x) {
  const long double turns = std::rint(x);
  return std::sin(pi * (x - turns)) * (std::fmod(turns, 2) == 0 ? 1 : -1);
}

inline constexpr auto sinpi = [](auto x) { return rounded(x, sine_of_half_turns(x)); };
inline constexpr auto cospi = [](auto x) { return rounded(x, sine_of_half_turns(std::fmod(x, 2) + 0.5L)); };
inline constexpr auto j0 = [](auto x) { return rounded(x, ::j0(x)); };
inline constexpr auto j1 = [](auto x) { return rounded(x, ::j1(x)); };
inline constexpr auto y0 = [](auto x) { return rounded(x, ::y0(x)); };
inline constexpr auto y1 = [](auto x) { return rounded(x, ::y1(x)); };
inline constexpr auto jn = [](int order, auto x) { return rounded(x, ::jn(order, x)); };
inline constexpr auto yn = [](int order, auto x) { return rounded(x, ::yn(order, x)); };

// The modified Bessel function of order 0 or 1, by its series, whose terms all have one sign.
inline long double bessel_i(int order, long double x) {
  long double term = order == 0 ? 1 : x / 2, total = 0;
  for (int k = 1; total + term != total && !std::isnan(total); ++k) {
    total += term;
    term *= x * x / (4.L * k * (k + order));
  }
  return total;
}

inline constexpr auto cyl_bessel_i0 = [](auto x) { return rounded(x, bessel_i(0, x)); };
inline constexpr auto cyl_bessel_i1 = [](auto x) { return rounded(x, bessel_i(1, x)); };

// e^(x^2) erfc(x), by its asymptotic series where the factors would overflow.
inline long double scaled_erfc(long double x) {
  if (!(x > 25)) return std::exp(x * x) * std::erfc(x);
  long double total = 1;
  for (int k = 8; k > 0; --k) total = 1 - total * (2 * k - 1) / (2 * x * x);
  return total / (x * std::sqrt(pi));
}

// The x with erfc(x) = y. Newton's method on the logarithm, which is concave, so it converges from above.
inline long double inverse_erfc(long double y) {
  if (y > 1) return -inverse_erfc(2 - y);
  long double x = std::sqrt(-std::log(y));
  for (int step = 0; step < 8 && std::isfinite(x); ++step) {
    const long double scaled = scaled_erfc(x);
    x += (std::log(scaled / y) - x * x) * scaled * std::sqrt(pi) / 2;
  }
  return x;
}

// A last step on erf itself restores what 1 - y loses near zero.
inline long double inverse_erf(long double y) {
  const long double x = std::copysign(inverse_erfc(1 - std::fabs(y)), y);
  return std::fabs(y) < 0.5 ? x + (y - std::erf(x)) * std::exp(x * x) * std::sqrt(pi) / 2 : x;
}

inline constexpr auto erfcx = [](auto x) { return rounded(x, scaled_erfc(x)); };
inline constexpr auto erfinv = [](auto y) { return rounded(y, inverse_erf(y)); };
inline constexpr auto erfcinv = [](auto y) { return rounded(y, inverse_erfc(y)); };
inline constexpr auto normcdf = [](auto x) { return rounded(x, std::erfc(-x * std::sqrt(0.5)) / 2); };
inline constexpr auto normcdfinv = [](auto y) { return rounded(y, -std::sqrt(2.L) * inverse_erfc(2.L * y)); };

inline constexpr auto unsigned_bits = [](auto x) { return u64{static_cast<Bits<decltype(x)>>(x)}; };
inline constexpr auto popc = [](auto x) { return __builtin_popcountll(unsigned_bits(x)); };
inline constexpr auto ffs = [](auto x) { return __builtin_ffsll(x); };
inline constexpr auto clz = [](auto x) {
  return (x == 0 ? 64 : __builtin_clzll(unsigned_bits(x))) - 64 + 8 * sizeof x;
};
inline constexpr auto hadd = [](auto a, auto b) { return (i64{a} + b) >> 1; };
inline constexpr auto rhadd = [](auto a, auto b) { return (i64{a} + b + 1) >> 1; };
inline constexpr auto sad = [](auto a, auto b, auto total) { return abs(i64{a} - b) + total; };
inline constexpr auto mul24 = [](auto a, auto b) { return (a << 8 >> 8) * (b << 8 >> 8); };
inline constexpr auto double2hiint = [](f64 x) { return bitcast<i64>(x) >> 32; };
inline constexpr auto double2loint = [](f64 x) { return bitcast<i64>(x); };
inline constexpr auto hiloint2double = [](u32 high, u32 low) { return bitcast<f64>(u64{high} << 32 | low); };

inline constexpr auto brev = [](auto x) {
  u64 reversed = 0;
  for (unsigned bit = 0; bit < 8 * sizeof x; ++bit) reversed = reversed << 1 | (unsigned_bits(x) >> bit & 1);
  return reversed;
};

inline u32 byte_perm(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int byte = 0; byte < 4; ++byte)
    result |= static_cast<u32>((u64{high} << 32 | low) >> 8 * (selectors >> 4 * byte & 7) & 0xff) << 8 * byte;
  return result;
}

}  // namespace imbrex::triton
