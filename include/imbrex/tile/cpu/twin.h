// Two vectors as one lane type. An exponential is one long chain of instructions, and a core looks too
// short a way ahead to overlap it with the next. On twins, the two chains are written in turn.
#pragma once

#include <type_traits>

#include "imbrex/tile/cpu/lanes.h"

namespace imbrex::tile::cpu {

template <class T>
struct Twin {
  T low, high;

  Twin() = default;
  Twin(T low, T high) : low(low), high(high) {}

  template <class Scalar, class = std::enable_if_t<std::is_convertible_v<Scalar, T>>>
  Twin(Scalar value) : low(value), high(value) {}
};

#define IMBREX_TWIN_OPERATOR(Result, symbol, Lanes)                   \
  inline Twin<Result> operator symbol(Twin<Lanes> a, Twin<Lanes> b) { \
    return {a.low symbol b.low, a.high symbol b.high};                \
  }
#define IMBREX_TWIN_OPERATORS(Lanes)    \
  IMBREX_TWIN_OPERATOR(Lanes, +, Lanes) \
  IMBREX_TWIN_OPERATOR(Lanes, -, Lanes) \
  IMBREX_TWIN_OPERATOR(Lanes, *, Lanes) \
  IMBREX_TWIN_OPERATOR(Mask, ==, Lanes) \
  IMBREX_TWIN_OPERATOR(Mask, !=, Lanes) \
  IMBREX_TWIN_OPERATOR(Mask, <, Lanes)  \
  IMBREX_TWIN_OPERATOR(Mask, <=, Lanes) \
  IMBREX_TWIN_OPERATOR(Mask, >, Lanes)  \
  IMBREX_TWIN_OPERATOR(Mask, >=, Lanes)
IMBREX_TWIN_OPERATORS(Floats)
IMBREX_TWIN_OPERATORS(Bits)
IMBREX_TWIN_OPERATOR(Floats, /, Floats)
IMBREX_TWIN_OPERATOR(Bits, ^, Bits)
IMBREX_TWIN_OPERATOR(Bits, &, Bits)
IMBREX_TWIN_OPERATOR(Bits, |, Bits)
IMBREX_TWIN_OPERATOR(Mask, &&, Mask)
IMBREX_TWIN_OPERATOR(Mask, ||, Mask)
#undef IMBREX_TWIN_OPERATORS
#undef IMBREX_TWIN_OPERATOR

inline Twin<Mask> operator!(Twin<Mask> a) { return {!a.low, !a.high}; }
inline Twin<Bits> operator<<(Twin<Bits> a, int count) { return {a.low << count, a.high << count}; }
inline Twin<Bits> operator>>(Twin<Bits> a, int count) { return {a.low >> count, a.high >> count}; }
inline Twin<Bits> to_bits(Twin<Floats> x) { return {to_bits(x.low), to_bits(x.high)}; }
inline Twin<Floats> from_bits(Twin<Bits> bits) { return {from_bits(bits.low), from_bits(bits.high)}; }

inline Twin<Floats> operator-(Twin<Floats> x) { return {-x.low, -x.high}; }
inline Twin<Floats> abs(Twin<Floats> x) { return {abs(x.low), abs(x.high)}; }
inline Twin<Floats> sqrt(Twin<Floats> x) { return {sqrt(x.low), sqrt(x.high)}; }
inline Twin<Floats> max(Twin<Floats> a, Twin<Floats> b) { return {max(a.low, b.low), max(a.high, b.high)}; }
inline Twin<Floats> min(Twin<Floats> a, Twin<Floats> b) { return {min(a.low, b.low), min(a.high, b.high)}; }

inline Twin<Floats> fma(Twin<Floats> a, Twin<Floats> b, Twin<Floats> c) {
  return {fma(a.low, b.low, c.low), fma(a.high, b.high, c.high)};
}

inline Twin<Floats> where(Twin<Mask> condition, Twin<Floats> yes, Twin<Floats> no) {
  return {where(condition.low, yes.low, no.low), where(condition.high, yes.high, no.high)};
}

// Two stops of a walk as one.
template <class Stop>
struct TwinCursor {
  using Floats = Twin<cpu::Floats>;
  Stop low, high;

  template <class Pointer>
  auto load(Pointer pointer) const {
    return Twin<decltype(low.load(pointer))>{low.load(pointer), high.load(pointer)};
  }

  template <class Pointer>
  void store(Pointer pointer, Floats x) const {
    low.store(pointer, x.low);
    high.store(pointer, x.high);
  }
};

}  // namespace imbrex::tile::cpu
