// AArch64 NEON: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#include "imbrex/tile/cpu/isa/plain_memory.h"

namespace imbrex::tile::cpu::isa {

constexpr int micro_rows = 6, micro_vectors = 4;  // 24 accumulators, 4 of B and 1 of A
constexpr int micro_unroll = 4;
constexpr int gemm_block_bytes = 256 << 10;  // of packed B: half of a modest L2
constexpr int gemm_depth = 256;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
inline Floats sqrt(Floats x) { return vsqrtq_f32(x); }

// Not vmaxq and vminq, which treat NaN otherwise than lane.h says.
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

}  // namespace imbrex::tile::cpu::isa
