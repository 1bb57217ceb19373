// AArch64 NEON: 32 registers of 4 floats.
#pragma once

#include <arm_neon.h>

#define IMBREX_CONVERTS_FLOAT16

#include "imbrex/tile/cpu/isa/plain_memory.h"
#include "imbrex/tile/cpu/isa/processor.h"

namespace imbrex::tile::cpu::isa {

constexpr int micro_rows = 6, micro_vectors = 4;  // 24 accumulators, 4 of B and 1 of A
constexpr int micro_unroll = 4;
constexpr int int8_rows = 8, int8_vectors = 3;
constexpr int usual_l2_bytes = 512 << 10;
constexpr int gemm_k = 256;

inline Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
inline void accumulate(Floats& sum, Floats a, Floats b) { sum = fma(a, b, sum); }
inline void keep_alive(Floats /*x*/) {}
inline Floats sqrt(Floats x) { return vsqrtq_f32(x); }

// Not vmaxq and vminq, which treat NaN otherwise than lane.h says.
inline Floats max(Floats a, Floats b) { return a > b ? a : b; }
inline Floats min(Floats a, Floats b) { return a < b ? a : b; }

inline Floats load_float16(const void* from) {
  return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(static_cast<const std::uint8_t*>(from))));
}

inline void store_float16(void* to, Floats x) {
  vst1_u8(static_cast<std::uint8_t*>(to), vreinterpret_u8_f16(vcvt_f16_f32(x)));
}

// Each byte of `numbers` is under 16, and chooses a byte of `table`.
inline Bits look_up_bytes(Bits table, Bits numbers) {
  return reinterpret_cast<Bits>(vqtbl1q_u8(reinterpret_cast<uint8x16_t>(table), reinterpret_cast<uint8x16_t>(numbers)));
}

// A widening multiply-add of int16 makes four products, as one of floats does.
using Int16Atoms = List<>;

// See sdot.h and mmla.h, which have register tiles of their own.
using Int8Atoms = List<>;
using BFloat16Atoms = List<>;

}  // namespace imbrex::tile::cpu::isa
