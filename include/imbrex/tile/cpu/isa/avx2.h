// AVX2 with FMA: 16 registers of 8 floats.
#pragma once

#include <immintrin.h>

#include <cstdint>

#include "imbrex/tile/base.h"
#include "imbrex/tile/cpu/isa/processor.h"

#define IMBREX_CONVERTS_FLOAT16

namespace imbrex::tile::cpu::isa {

constexpr int width = 8;
constexpr int micro_rows = 6, micro_vectors = 2;  // 12 accumulators, 2 of B and 1 of A
constexpr int micro_unroll = 8;                   // about 50 cycles, in which the prefetcher fetches one line
constexpr int int8_rows = 4, int8_vectors = 3;
constexpr int usual_l2_bytes = 512 << 10;
constexpr int gemm_k = 384;

using Floats = float __attribute__((vector_size(32)));
using Bits = std::uint32_t __attribute__((vector_size(32)));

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
inline void keep_alive(Floats /*x*/) {}

inline Floats load_first(const float* from, int count) { return _mm256_maskload_ps(from, first_lanes(count)); }
inline void store_first(float* to, Floats x, int count) { _mm256_maskstore_ps(to, first_lanes(count), x); }

inline Bits load_bytes(const std::uint8_t* from) {
  return reinterpret_cast<Bits>(_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from))));
}

inline Bits load_shorts(const void* from) {
  return reinterpret_cast<Bits>(_mm256_cvtepu16_epi32(_mm_loadu_si128(static_cast<const __m128i*>(from))));
}

inline void store_shorts(void* to, Bits x) {
  const auto lanes = reinterpret_cast<__m256i>(x);
  _mm_storeu_si128(static_cast<__m128i*>(to),
                   _mm_packus_epi32(_mm256_castsi256_si128(lanes), _mm256_extracti128_si256(lanes, 1)));
}

// Each group of four lanes gets 16 bytes, which lie `stride` bytes after those of the group before.
inline Bits load_groups(const std::uint8_t* from, Index stride) {
  const auto group = [&](Index number) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + number * stride));
  };
  return reinterpret_cast<Bits>(_mm256_inserti128_si256(_mm256_castsi128_si256(group(0)), group(1), 1));
}

// Each byte of `numbers` is under 16, and chooses a byte of its own group of four lanes in `table`.
inline Bits look_up_bytes(Bits table, Bits numbers) {
  return reinterpret_cast<Bits>(
      _mm256_shuffle_epi8(reinterpret_cast<__m256i>(table), reinterpret_cast<__m256i>(numbers)));
}

inline Floats load_float16(const void* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(from)));
}
inline void store_float16(void* to, Floats x) {
  _mm_storeu_si128(static_cast<__m128i*>(to), _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline void stream(float* to, Floats x) { _mm256_stream_ps(to, x); }
inline void finish_streaming() { _mm_sfence(); }

// Instructions that add the products of two pairs to each lane. See pair_kernel.h.
struct Vnni {
  static constexpr const char* name = "AVX-VNNI int16";
  static bool is_supported() { return processor().avx_vnni; }
  static bool pays() { return true; }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
};

struct MultiplyThenAdd {
  static constexpr const char* name = "AVX2 int16";
  static bool is_supported() { return true; }
  static bool pays() {
    return processor().is_intel || processor().is_zen3_or_later;
  }  // earlier Zen has one integer multiplier
  static void accumulate(Bits& sum, Bits a, Bits b) {
    Bits products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "x"(b));
  }
};

// See int8_kernel.h.
struct VnniQuads {
  static constexpr const char* name = "AVX-VNNI int8";
  static constexpr bool takes_unsigned_a = true;
  static bool is_supported() { return processor().avx_vnni; }
  static bool pays() { return true; }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
  }
};

// The same sums without VNNI, at the rate of int16 at best, so only a forced int8 uses it. Moving A's signs to B leaves
// bytes of at most 127, whose pairs of products cannot saturate.
struct SignedQuads {
  static constexpr const char* name = "AVX2 int8";
  static constexpr bool takes_unsigned_a = false;
  static bool is_supported() { return true; }
  static bool pays() { return false; }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    const auto bytes = [](Bits x) { return reinterpret_cast<__m256i>(x); };
    const __m256i pairs = _mm256_maddubs_epi16(_mm256_abs_epi8(bytes(a)), _mm256_sign_epi8(bytes(b), bytes(a)));
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1))));
  }
};

// See byte_kernel.h.
struct BytePairs {
  static constexpr const char* name = "AVX2 byte pairs";
  static constexpr bool takes_unsigned_a = true;
  static bool is_supported() { return true; }
  static bool pays() { return true; }
  static void accumulate_halves(Bits& sum, Bits a, Bits b) {
    Bits pairs;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+x"(sum), "=&x"(pairs) : "x"(a), "x"(b));
  }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    Bits pairs;
    asm volatile("vpmaddubsw %2, %1, %0" : "=x"(pairs) : "x"(a), "x"(b));
    asm volatile("vpaddd %1, %0, %0" : "+x"(sum) : "x"(add_halves(pairs)));
  }
  static Bits add_halves(Bits x) {
    return reinterpret_cast<Bits>(_mm256_madd_epi16(reinterpret_cast<__m256i>(x), _mm256_set1_epi16(1)));
  }
};

using FewRowsAtoms = List<VnniQuads, BytePairs>;
using Int8Atoms = List<VnniQuads, SignedQuads>;
using ExactQuadAtoms = List<VnniQuads>;  // These take -128 too.
using Int16Atoms = List<Vnni, MultiplyThenAdd>;
using BFloat16Atoms = List<>;

}  // namespace imbrex::tile::cpu::isa
