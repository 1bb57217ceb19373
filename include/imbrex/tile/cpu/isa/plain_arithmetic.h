// Arithmetic that any compiler can make of its own vectors.
#pragma once

#include "imbrex/tile/cpu/isa/plain_memory.h"

namespace imbrex::tile::cpu::isa {

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
inline void keep_alive(Floats /*x*/) {}
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

inline Floats sqrt(Floats x) {
  for (int lane = 0; lane < width; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

}  // namespace imbrex::tile::cpu::isa
