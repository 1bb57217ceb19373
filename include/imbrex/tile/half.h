// The 16-bit formats, and their conversions for any lane type. Narrowing rounds to the nearest, and ties to even.
#pragma once

#include "imbrex/tile/math.h"

namespace imbrex::tile {

struct BFloat16 {
  std::uint16_t bits;

  template <class Bits>
  IMBREX_KERNEL static auto widen(Bits bits) {
    return from_bits(bits << 16);
  }

  template <class V>
  IMBREX_KERNEL static auto narrow(V x) {
    const auto bits = to_bits(x);
    const V rounded = from_bits(bits + 0x7fffU + ((bits >> 16) & 1U));
    return to_bits(where(abs(x) > -1.F, rounded, from_bits(0x7fc00000U))) >> 16;  // a NaN could carry into its sign
  }

  IMBREX_KERNEL explicit operator float() const { return widen(std::uint32_t{bits}); }
};

struct Float16 {
  std::uint16_t bits;

  // A float with the same fields is 2^112 times too small, also for subnormals.
  template <class Bits>
  IMBREX_KERNEL static auto widen(Bits bits) {
    const Bits fields = (bits & 0x7fffU) << 13;
    const auto normal = from_bits(fields + (112U << 23));
    const auto subnormal = from_bits(fields + (113U << 23)) - 0x1p-14F;
    const auto finite = where(fields > 0x7fffffU, normal, subnormal);
    const auto size = where(fields > 0xf7fffffU, from_bits(fields + (224U << 23)), finite);
    return from_bits(to_bits(size) ^ ((bits & 0x8000U) << 16));
  }

  template <class V>
  IMBREX_KERNEL static auto narrow(V x) {
    const V size = min(V(65536.F), abs(x));
    const auto bits = to_bits(size);
    const V normal = from_bits((bits + (0xfffU - (112U << 23)) + ((bits >> 13) & 1U)) >> 13);
    const V subnormal = from_bits(to_bits(size + 0.5F) & 0x7ffU);  // whose last bit is worth 2^-24
    const V fields = where(size < 0x1p-14F, subnormal, where(size > -1.F, normal, from_bits(0x7e00U)));
    return to_bits(fields) ^ ((to_bits(x) >> 16) & 0x8000U);
  }

  IMBREX_KERNEL explicit operator float() const { return widen(std::uint32_t{bits}); }
};

}  // namespace imbrex::tile
