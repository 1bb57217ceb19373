// Two vectors as one lane type. An exponential is one long chain of instructions, and a core looks too
// short a way ahead to overlap it with the next. On vector pairs, the two chains are written in turn.
#pragma once

#include <type_traits>

#include "imbrex/tile/cpu/lanes.h"

namespace imbrex::tile::cpu {

template <class T>
struct VectorPair {
  T low, high;

  VectorPair() = default;
  VectorPair(T low, T high) : low(low), high(high) {}

  template <class Scalar, class = std::enable_if_t<std::is_convertible_v<Scalar, T>>>
  VectorPair(Scalar value) : low(value), high(value) {}
};

#define IMBREX_TWIN_OPERATOR(Result, symbol, Lanes)                                     \
  inline VectorPair<Result> operator symbol(VectorPair<Lanes> a, VectorPair<Lanes> b) { \
    return {a.low symbol b.low, a.high symbol b.high};                                  \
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

inline VectorPair<Mask> operator!(VectorPair<Mask> a) { return {!a.low, !a.high}; }
inline VectorPair<Bits> operator<<(VectorPair<Bits> a, int count) { return {a.low << count, a.high << count}; }
inline VectorPair<Bits> operator>>(VectorPair<Bits> a, int count) { return {a.low >> count, a.high >> count}; }
inline VectorPair<Bits> to_bits(VectorPair<Floats> x) { return {to_bits(x.low), to_bits(x.high)}; }
inline VectorPair<Floats> from_bits(VectorPair<Bits> bits) { return {from_bits(bits.low), from_bits(bits.high)}; }

inline VectorPair<Floats> operator-(VectorPair<Floats> x) { return {-x.low, -x.high}; }
inline VectorPair<Floats> abs(VectorPair<Floats> x) { return {abs(x.low), abs(x.high)}; }
inline VectorPair<Floats> sqrt(VectorPair<Floats> x) { return {sqrt(x.low), sqrt(x.high)}; }
inline VectorPair<Floats> max(VectorPair<Floats> a, VectorPair<Floats> b) {
  return {max(a.low, b.low), max(a.high, b.high)};
}
inline VectorPair<Floats> min(VectorPair<Floats> a, VectorPair<Floats> b) {
  return {min(a.low, b.low), min(a.high, b.high)};
}

inline VectorPair<Floats> fma(VectorPair<Floats> a, VectorPair<Floats> b, VectorPair<Floats> c) {
  return {fma(a.low, b.low, c.low), fma(a.high, b.high, c.high)};
}

inline VectorPair<Floats> where(VectorPair<Mask> condition, VectorPair<Floats> yes, VectorPair<Floats> no) {
  return {where(condition.low, yes.low, no.low), where(condition.high, yes.high, no.high)};
}

// Two stops of a walk as one.
template <class Stop>
struct VectorPairCursor {
  using Floats = VectorPair<cpu::Floats>;
  Stop low, high;

  template <class Pointer>
  auto load(Pointer pointer) const {
    return VectorPair<decltype(low.load(pointer))>{low.load(pointer), high.load(pointer)};
  }

  template <class Pointer>
  void store(Pointer pointer, Floats x) const {
    low.store(pointer, x.low);
    high.store(pointer, x.high);
  }
};

}  // namespace imbrex::tile::cpu
