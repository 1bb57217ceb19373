// AVX-512 F, BW, DQ and VL: 32 registers of 16 floats.
#pragma once

// GCC 12 warns about its own intrinsics' deliberately undefined operands.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include <cstdint>

namespace imbrex::tile::cpu::isa {

constexpr int width = 16;
constexpr int micro_rows = 6, micro_vectors = 4;  // 24 accumulators, 4 of B and 1 of A
constexpr int micro_unroll = 2;                   // 25 to 50 cycles, in which the lookahead fetches one line
constexpr int gemm_block_bytes = 512 << 10;       // of packed B: half of the smallest L2 that has this unit
constexpr int gemm_depth = 384;

using Floats = float __attribute__((vector_size(64)));

inline __mmask16 first_lanes(int count) { return static_cast<__mmask16>((1U << count) - 1); }

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }

// Left to choose the form and the order of a micro-kernel's multiply-adds, GCC spills its accumulators.
inline void accumulate(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

inline Floats load_first(const float* from, int count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
inline void store_first(float* to, Floats x, int count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }

inline Floats load_bytes(const std::uint8_t* from) {
  return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

inline void stream(float* to, Floats x) { _mm512_stream_ps(to, x); }
inline void finish_streaming() { _mm_sfence(); }

}  // namespace imbrex::tile::cpu::isa
