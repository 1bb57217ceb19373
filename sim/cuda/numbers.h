// The Tensor Cores' formats and rounding.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

#include "imbrex/tile/cuda/vocabulary.cuh"

namespace imbrex::sim::cuda {

enum class Number : std::uint8_t { float16, bfloat16, e4m3, e5m2 };

constexpr int bytes_of(Number type) { return type == Number::e4m3 || type == Number::e5m2 ? 1 : 2; }

inline float towards_zero(double x, int fraction_bits = 23) {
  std::uint64_t bits = 0;
  std::memcpy(&bits, &x, sizeof bits);
  bits &= ~std::uint64_t{0} << (52 - fraction_bits);
  std::memcpy(&x, &bits, sizeof bits);
  return static_cast<float>(x);
}

inline float decode(Number type, std::uint32_t bits) {
  switch (type) {
    case Number::float16: return tile::Float16::widen(bits);
    case Number::bfloat16: return tile::BFloat16::widen(bits);
    case Number::e5m2: return tile::Float16::widen(bits << 8);
    default:  // a half with the same fields is 256 times too small; there is no infinity, and one NaN
      return (bits & 0x7fU) == 0x7fU ? NAN : 256 * tile::Float16::widen((bits & 0x80U) << 8 | (bits & 0x7fU) << 7);
  }
}

// Rounds to the nearest, with ties to even. What is too large becomes the largest.
inline std::uint32_t encode_byte(Number type, float x) {
  if (std::isnan(x)) return 0x7f;
  const bool is_e4m3 = type == Number::e4m3;
  const int fraction_bits = is_e4m3 ? 3 : 2, least_exponent = is_e4m3 ? -6 : -14;
  const float size = std::min(std::abs(x), is_e4m3 ? tile::cuda::E4M3::largest : tile::cuda::E5M2::largest);
  const int exponent = size == 0 ? least_exponent : std::max(std::ilogb(size), least_exponent);
  const auto units = static_cast<std::uint32_t>(std::nearbyint(std::ldexp(size, fraction_bits - exponent)));
  return (((exponent - least_exponent) << fraction_bits) + units) | (std::signbit(x) ? 0x80U : 0);
}

}  // namespace imbrex::sim::cuda
