// The operations on lanes, for a lane type that is one scalar.
//
// Mathematics is written against these names and the usual operators. A target with wider lanes
// overloads them for its own types, which argument-dependent lookup then finds.
#pragma once

#include <cmath>
#include <cstring>
#include <limits>

#include "imbrex/tile/base.h"

namespace imbrex::tile {

constexpr float infinity = std::numeric_limits<float>::infinity();

// A function with a namesake in the C library is a template, so that a call is not ambiguous where both are in scope.

// Compilers are told never to fuse on their own, so a value has the same bits wherever it is computed.
template <class = void>
IMBREX_KERNEL float fma(float a, float b, float c) {
  return ::fmaf(a, b, c);
}

// Both return `b` if either is NaN, as the x86 instructions do.
template <class = void>
IMBREX_KERNEL float max(float a, float b) {
  return a > b ? a : b;
}
template <class = void>
IMBREX_KERNEL float min(float a, float b) {
  return a < b ? a : b;
}

template <class = void>
IMBREX_KERNEL float abs(float x) {
  return ::fabsf(x);
}
template <class = void>
IMBREX_KERNEL float sqrt(float x) {
  return ::sqrtf(x);
}
template <class = void>
IMBREX_KERNEL float log(float x) {
  return ::logf(x);
}
IMBREX_KERNEL float where(bool condition, float yes, float no) { return condition ? yes : no; }

IMBREX_KERNEL std::uint32_t to_bits(float x) {
  std::uint32_t bits = 0;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

IMBREX_KERNEL float from_bits(std::uint32_t bits) {
  float x = 0;
  memcpy(&x, &bits, sizeof x);
  return x;
}

}  // namespace imbrex::tile
