// AVX2 with FMA: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace imbrex::tile::cpu::isa {

constexpr int width = 8;
constexpr int micro_rows = 6, micro_vectors = 2;  // 12 accumulators, 2 of B and 1 of A
constexpr int micro_unroll = 8;                   // about 50 cycles, in which the lookahead fetches one line
constexpr int gemm_block_bytes = 288 << 10;       // of packed B: just over half of the L2 of Zen 2 and 3
constexpr int gemm_depth = 384;

using Floats = float __attribute__((vector_size(32)));

inline __m256i first_lanes(int count) {
  return _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
}

inline Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm256_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm256_min_ps(a, b); }
inline Floats sqrt(Floats x) { return _mm256_sqrt_ps(x); }

// Left to choose the form and the order of a micro-kernel's multiply-adds, GCC spills its accumulators.
inline void accumulate(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
}

inline Floats load_first(const float* from, int count) { return _mm256_maskload_ps(from, first_lanes(count)); }
inline void store_first(float* to, Floats x, int count) { _mm256_maskstore_ps(to, first_lanes(count), x); }

inline Floats load_bytes(const std::uint8_t* from) {
  return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

inline void stream(float* to, Floats x) { _mm256_stream_ps(to, x); }
inline void finish_streaming() { _mm_sfence(); }

}  // namespace imbrex::tile::cpu::isa
