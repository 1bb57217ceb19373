// Loads and stores of four floats, for instruction sets with neither masks nor streaming stores.
#pragma once

#include <cstdint>
#include <cstring>

namespace imbrex::tile::cpu::isa {

constexpr int width = 4;

using Floats = float __attribute__((vector_size(16)));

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

inline Floats load_bytes(const std::uint8_t* from) {
  Floats x = {};
  for (int lane = 0; lane < width; ++lane) x[lane] = from[lane];
  return x;
}

inline void stream(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline void finish_streaming() {}

}  // namespace imbrex::tile::cpu::isa
