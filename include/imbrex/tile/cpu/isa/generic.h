// Any processor: whatever the compiler makes of four floats, assuming 16 registers and no fused multiply-add.
#pragma once

#include "imbrex/tile/cpu/isa/plain_memory.h"

namespace imbrex::tile::cpu::isa {

constexpr int micro_rows = 6, micro_vectors = 2;  // 12 accumulators, 2 of B, 1 of A and 1 product
constexpr int micro_unroll = 4;
constexpr int gemm_block_bytes = 128 << 10;  // of packed B: half of a small L2
constexpr int gemm_depth = 256;

inline Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
inline void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

inline Floats sqrt(Floats x) {
  for (int lane = 0; lane < width; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
  return x;
}

}  // namespace imbrex::tile::cpu::isa
