// Loads and stores for instruction sets with neither masks nor streaming stores.
#pragma once

#include <cstdint>
#include <cstring>

#include "imbrex/tile/base.h"

namespace imbrex::tile::cpu::isa {

#ifdef IMBREX_WIDE_SHAPES
constexpr int width = 16;
#else
constexpr int width = 4;
#endif

using Floats = float __attribute__((vector_size(4 * width)));
using Bits = std::uint32_t __attribute__((vector_size(4 * width)));
using Shorts = std::uint16_t __attribute__((vector_size(2 * width)));

inline Floats load_first(const float* from, int count) {
  Floats x = {};
  for (int lane = 0; lane < width; ++lane) x[lane] = lane < count ? from[lane] : 0.F;
  return x;
}

inline void store_first(float* to, Floats x, int count) {
  for (int lane = 0; lane < width; ++lane) {
    if (lane < count) to[lane] = x[lane];
  }
}

inline Bits load_bytes(const std::uint8_t* from) {
  Bits x = {};
  for (int lane = 0; lane < width; ++lane) x[lane] = from[lane];
  return x;
}

inline Bits load_shorts(const void* from) {
  Shorts x;
  std::memcpy(&x, from, sizeof x);
  return __builtin_convertvector(x, Bits);
}

inline void store_shorts(void* to, Bits x) {
  const Shorts shorts = __builtin_convertvector(x, Shorts);
  std::memcpy(to, &shorts, sizeof shorts);
}

// Each group of four lanes gets 16 bytes, which lie `stride` bytes after those of the group before.
inline Bits load_groups(const std::uint8_t* from, Index stride) {
  Bits x = {};
  for (Index group = 0; group < width / 4; ++group)
    std::memcpy(reinterpret_cast<char*>(&x) + 16 * group, from + group * stride, 16);
  return x;
}

inline void stream(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline void finish_streaming() {}

}  // namespace imbrex::tile::cpu::isa
