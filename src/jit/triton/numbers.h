// Triton's scalar types, and the conversions between them.
#pragma once

#include <limits>
#include <type_traits>

#include "imbrex/tile/half.h"

namespace imbrex::triton {

// Generated code has only these in scope, and `tl` for the rest.
inline namespace types {
namespace tl = triton;

using i8 = std::int8_t;
using i16 = std::int16_t;
using i32 = std::int32_t;
using i64 = std::int64_t;
using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using f32 = float;
using f64 = double;

// Enumerations, because compilers vectorise them as they do integers, which they do not do for structs.
enum class f16 : u16 {};
enum class bf16 : u16 {};
enum class f8e4m3fn : u8 {};
enum class f8e5m2 : u8 {};
enum class f8e4m3fnuz : u8 {};
enum class f8e5m2fnuz : u8 {};
}  // namespace types

using tile::infinity;

template <class To, class From>
To bitcast(From x) {
  return __builtin_bit_cast(To, x);
}

template <class T>
T where(bool condition, T yes, T no) {
  return condition ? yes : no;
}

// An 8-bit float. Narrowing rounds to the nearest, ties to even, and saturates, as a GPU's instruction does.
// With `UnsignedZero`, the code of -0 is the only NaN. Otherwise the codes above `Largest` are infinity and NaN.
template <int Mantissa, u32 Bias, u32 Largest, bool UnsignedZero>
struct Float8 {
  static constexpr int dropped = 23 - Mantissa;
  static constexpr u32 rebias = (127 - Bias) << 23;

  static float widen(u32 bits) {
    const u32 fields = bits & 0x7fU, first_normal = rebias + (1U << 23);
    const float normal = tile::from_bits((fields << dropped) + rebias);
    const float subnormal = tile::from_bits((fields << dropped) + first_normal) - tile::from_bits(first_normal);
    const float special = where(fields == Largest + 1 && fields != 0x7fU, infinity, tile::from_bits(0x7fc00000U));
    const bool is_special = UnsignedZero ? bits == 0x80U : fields > Largest;
    const float size = where(is_special, special, where(fields >> Mantissa != 0, normal, subnormal));
    return tile::from_bits(tile::to_bits(size) | (bits & 0x80U) << 24);
  }

  static u32 narrow(float x) {
    const float size = tile::min(tile::from_bits((Largest << dropped) + rebias), tile::abs(x));
    const u32 bits = tile::to_bits(size), sign = tile::to_bits(x) >> 24 & 0x80U;
    const u32 normal = (bits - rebias + (1U << (dropped - 1)) - 1 + (bits >> dropped & 1U)) >> dropped;
    const u32 subnormal = tile::to_bits(size + tile::from_bits(rebias + ((1U + dropped) << 23))) & 0x7fU;
    const u32 fields = where(bits < rebias + (1U << 23), subnormal, normal);
    return where(std::isnan(x), UnsignedZero ? 0x80U : 0x7fU, fields | where(UnsignedZero && fields == 0, 0U, sign));
  }
};

// The low four bits are MX's E2M1: a sign, and one of 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
inline f32 from_e2m1(u32 code) {
  const u32 fields = code & 7U, size = where(fields > 1, (fields << 22) + (126U << 23), fields * (126U << 23));
  return tile::from_bits(size | (code & 8U) << 28);
}

// MX's scales are a bare exponent, whose largest code is NaN.
inline f32 from_e8m0(u32 code) { return tile::from_bits(code << 23 | where(code == 0 || code == 255, 1U << 22, 0U)); }

// Narrows a float that bfloat16 holds exactly, which needs no rounding.
inline bf16 upper_half(f32 x) { return static_cast<bf16>(static_cast<u16>(tile::to_bits(x) >> 16)); }

tile::Float16 format_of(f16);
tile::BFloat16 format_of(bf16);
Float8<3, 7, 0x7e, false> format_of(f8e4m3fn);
Float8<2, 15, 0x7b, false> format_of(f8e5m2);
Float8<3, 8, 0x7f, true> format_of(f8e4m3fnuz);
Float8<2, 16, 0x7f, true> format_of(f8e5m2fnuz);

template <class T>
using Bits = std::conditional_t<sizeof(T) == 1, u8,
                                std::conditional_t<sizeof(T) == 2, u16, std::conditional_t<sizeof(T) == 4, u32, u64>>>;

template <class To, class From>
To to(From x);

template <class To, class From>
To toward_zero(From x) {
  using Wide = std::conditional_t<std::is_same_v<From, f64>, f64, f32>;
  const To nearest = to<To>(x);
  const bool is_larger = std::fabs(to<Wide>(nearest)) > std::fabs(to<Wide>(x));
  return bitcast<To>(static_cast<Bits<To>>(bitcast<Bits<To>>(nearest) - is_larger));
}

// A float that is too large for an integer type saturates, and a NaN becomes zero, as on a GPU.
template <class To, class From>
To to(From x) {
  if constexpr (std::is_enum_v<From>) {
    return to<To>(decltype(format_of(x))::widen(u32{static_cast<Bits<From>>(x)}));
  } else if constexpr (std::is_enum_v<To> && std::is_same_v<From, f64>) {
    const f32 cut = toward_zero<f32>(x);  // with a last bit for what it lost, so that it is rounded only once
    return to<To>(tile::from_bits(tile::to_bits(cut) | (cut != x)));
  } else if constexpr (std::is_enum_v<To>) {
    return static_cast<To>(static_cast<Bits<To>>(decltype(format_of(To{}))::narrow(static_cast<f32>(x))));
  } else if constexpr (std::is_integral_v<To> && std::is_floating_point_v<From>) {
    constexpr To lowest = std::numeric_limits<To>::min(), highest = std::numeric_limits<To>::max();
    const bool is_low = x <= static_cast<From>(lowest), is_high = x >= static_cast<From>(highest);
    const auto inside = static_cast<To>(where(is_low | is_high | std::isnan(x), From{0}, x));
    return where(is_low, lowest, where(is_high, highest, inside));
  } else {
    return static_cast<To>(x);
  }
}

}  // namespace imbrex::triton
