// The lane type. No instruction is known to pass between float and integer vectors, so integers go lane by lane.
#pragma once

#include <simd.h>

#include "imbrex/tile/element.h"
#include "imbrex/tile/math.h"
#include "imbrex/tile/sunway/ldm.h"

namespace imbrex::tile::sunway {

struct Floats {
  floatv8 raw;

  Floats() = default;
  Floats(floatv8 raw) : raw(raw) {}
  Floats(float x) : raw(simd_set_floatv8(x, x, x, x, x, x, x, x)) {}
};

struct Mask {
  floatv8 raw;  // zero for false
};

struct Bits {
  std::uint32_t at[width];

  Bits() = default;
  Bits(std::uint32_t x) : at{x, x, x, x, x, x, x, x} {}
};

inline Floats load(const float* aligned) {
  floatv8 x;
  simd_load(x, aligned);
  return x;
}

inline Floats load_anywhere(const float* from) {
  floatv8 x;
  simd_loadu(x, from);
  return x;
}

inline void store(float* aligned, Floats x) { simd_store(x.raw, aligned); }

// Calls use(lane, value) for the first `count` lanes. The stack is in LDM.
template <class Use>
void for_lanes(Floats x, Index count, Use use) {
  alignas(32) float lanes[width];
  store(lanes, x);
  for (Index lane = 0; lane < count; ++lane) use(lane, read(lanes + lane));
}

template <class Make>
Floats make_floats(Make make) {
  alignas(32) float lanes[width];
  for (Index lane = 0; lane < width; ++lane) write(lanes + lane, make(lane));
  return load(lanes);
}

template <class Make>
Bits make_bits(Make make) {
  note_arithmetic(width);
  Bits bits{};
  for (Index lane = 0; lane < width; ++lane) bits.at[lane] = make(lane);
  return bits;
}

inline void store_first(float* to, Floats x, Index count) {
  if (count < width) return for_lanes(x, count, [&](Index lane, float value) { write(to + lane, value); });
  simd_storeu(x.raw, to);
}

inline Floats operator+(Floats a, Floats b) { return a.raw + b.raw; }
inline Floats operator-(Floats a, Floats b) { return a.raw - b.raw; }
inline Floats operator*(Floats a, Floats b) { return a.raw * b.raw; }
inline Floats operator/(Floats a, Floats b) { return a.raw / b.raw; }
inline Floats operator-(Floats x) { return -x.raw; }
inline Mask operator<(Floats a, Floats b) { return {simd_vfcmplts(a.raw, b.raw)}; }
inline Mask operator>(Floats a, Floats b) { return b < a; }
inline Mask operator==(Floats a, Floats b) { return {simd_vfcmpeqs(a.raw, b.raw)}; }

inline Mask operator!(Mask a) { return Floats(a.raw) == 0.F; }
inline Mask operator&&(Mask a, Mask b) { return {simd_vfseleqs(a.raw, a.raw, b.raw)}; }
inline Mask operator||(Mask a, Mask b) { return {simd_vfseleqs(a.raw, b.raw, a.raw)}; }
inline Mask operator!=(Floats a, Floats b) { return !(a == b); }
inline Mask operator<=(Floats a, Floats b) { return a < b || a == b; }
inline Mask operator>=(Floats a, Floats b) { return b <= a; }

inline Floats fma(Floats a, Floats b, Floats c) { return simd_vmas(a.raw, b.raw, c.raw); }
inline Floats abs(Floats x) { return simd_vabss(x.raw); }
inline Floats sqrt(Floats x) { return simd_vsqrts(x.raw); }
inline Floats where(Mask condition, Floats yes, Floats no) { return simd_vfseleqs(condition.raw, no.raw, yes.raw); }

// What simd_smaxs and simd_smins do with NaN is not known, and the kernels depend on it.
inline Floats max(Floats a, Floats b) { return where(a > b, a, b); }
inline Floats min(Floats a, Floats b) { return where(a < b, a, b); }

#define IMBREX_BITS_OPERATOR(symbol)                                            \
  inline Bits operator symbol(const Bits& a, const Bits& b) {                   \
    return make_bits([&](Index lane) { return a.at[lane] symbol b.at[lane]; }); \
  }
IMBREX_BITS_OPERATOR(+)
IMBREX_BITS_OPERATOR(-)
IMBREX_BITS_OPERATOR(*)
IMBREX_BITS_OPERATOR(&)
IMBREX_BITS_OPERATOR(|)
IMBREX_BITS_OPERATOR(^)
IMBREX_BITS_OPERATOR(<<)
IMBREX_BITS_OPERATOR(>>)
#undef IMBREX_BITS_OPERATOR

template <class Test>
Mask make_mask(Test test) {
  note_arithmetic(width);
  return {make_floats([&](Index lane) { return test(lane) ? 1.F : 0.F; }).raw};
}

#define IMBREX_BITS_COMPARISON(symbol)                                          \
  inline Mask operator symbol(const Bits& a, const Bits& b) {                   \
    return make_mask([&](Index lane) { return a.at[lane] symbol b.at[lane]; }); \
  }
IMBREX_BITS_COMPARISON(==)
IMBREX_BITS_COMPARISON(!=)
IMBREX_BITS_COMPARISON(<)
IMBREX_BITS_COMPARISON(<=)
IMBREX_BITS_COMPARISON(>)
IMBREX_BITS_COMPARISON(>=)
#undef IMBREX_BITS_COMPARISON

inline Bits to_bits(Floats x) {
  Bits bits{};
  for_lanes(x, width, [&](Index lane, float value) { bits.at[lane] = tile::to_bits(value); });
  return bits;
}

inline Floats from_bits(const Bits& bits) {
  return make_floats([&](Index lane) { return tile::from_bits(bits.at[lane]); });
}

inline Bits count_from(Index first, Index step = 1) {
  return make_bits([&](Index lane) { return static_cast<std::uint32_t>(first + lane * step); });
}

}  // namespace imbrex::tile::sunway
