// Arithmetic that any compiler can make of its own vectors.
#pragma once

#include "imbrex/tile/cpu/isa/plain_memory.h"

namespace imbrex::tile::cpu::isa {

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
inline void keep_alive(Floats /*x*/) {}
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

// Each byte of `numbers` is under 16, and chooses a byte of its own group of four lanes in `table`.
inline Bits look_up_bytes(Bits table, Bits numbers) {
  using Bytes = std::uint8_t __attribute__((vector_size(sizeof(Bits))));
  const auto entries = reinterpret_cast<Bytes>(table);
  auto bytes = reinterpret_cast<Bytes>(numbers);
  for (int i = 0; i < 4 * width; ++i) bytes[i] = entries[i / 16 * 16 + bytes[i]];
  return reinterpret_cast<Bits>(bytes);
}

inline Floats sqrt(Floats x) {
  for (int lane = 0; lane < width; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

}  // namespace imbrex::tile::cpu::isa
