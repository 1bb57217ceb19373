// AVX-512 F, BW, DQ and VL.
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

#include "imbrex/tile/base.h"
#include "imbrex/tile/cpu/isa/avx512_shapes.h"
#include "imbrex/tile/cpu/isa/processor.h"

#define IMBREX_CONVERTS_FLOAT16

namespace imbrex::tile::cpu::isa {

constexpr int width = 16;
using Floats = float __attribute__((vector_size(64)));
using Bits = std::uint32_t __attribute__((vector_size(64)));

inline __mmask16 first_lanes(int count) { return static_cast<__mmask16>((1U << count) - 1); }

inline Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
inline Floats max(Floats a, Floats b) { return _mm512_max_ps(a, b); }
inline Floats min(Floats a, Floats b) { return _mm512_min_ps(a, b); }
inline Floats sqrt(Floats x) { return _mm512_sqrt_ps(x); }

// Left to choose the form and the order of a micro-kernel's multiply-adds, GCC spills its accumulators.
inline void accumulate(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// Ends a value's life here. Otherwise GCC moves an accumulator into the register of an input that has just died.
inline void keep_alive(Floats x) { asm volatile("" : : "v"(x)); }

inline Floats load_first(const float* from, int count) { return _mm512_maskz_loadu_ps(first_lanes(count), from); }
inline void store_first(float* to, Floats x, int count) { _mm512_mask_storeu_ps(to, first_lanes(count), x); }

inline Bits load_bytes(const std::uint8_t* from) {
  return reinterpret_cast<Bits>(_mm512_cvtepu8_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from))));
}

inline Bits load_shorts(const void* from) {
  return reinterpret_cast<Bits>(_mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i*>(from))));
}

inline void store_shorts(void* to, Bits x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtepi32_epi16(reinterpret_cast<__m512i>(x)));
}

// Each group of four lanes gets 16 bytes, which lie `stride` bytes after those of the group before.
inline Bits load_groups(const std::uint8_t* from, Index stride) {
  const auto group = [&](Index number) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + number * stride));
  };
  const __m512i half = _mm512_inserti32x4(_mm512_castsi128_si512(group(0)), group(1), 1);
  return reinterpret_cast<Bits>(_mm512_inserti32x4(_mm512_inserti32x4(half, group(2), 2), group(3), 3));
}

// Each byte of `numbers` is under 16, and chooses a byte of its own group of four lanes in `table`.
inline Bits look_up_bytes(Bits table, Bits numbers) {
  return reinterpret_cast<Bits>(
      _mm512_shuffle_epi8(reinterpret_cast<__m512i>(table), reinterpret_cast<__m512i>(numbers)));
}

inline Floats load_float16(const void* from) {
  return _mm512_cvtph_ps(_mm256_loadu_si256(static_cast<const __m256i*>(from)));
}
inline void store_float16(void* to, Floats x) {
  _mm256_storeu_si256(static_cast<__m256i*>(to), _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

inline void stream(float* to, Floats x) { _mm512_stream_ps(to, x); }
inline void finish_streaming() { _mm_sfence(); }

// Instructions that add the products of two pairs to each lane. See pair_kernel.h. Without VNNI, the
// multiplication and the addition of int16 take the very ports that two multiply-adds of floats would.
struct Vnni {
  static constexpr const char* name = "AVX-512 VNNI int16";
  static bool is_supported() { return processor().avx512_vnni; }
  static bool pays() { return true; }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};

struct DotBFloat16 {
  static constexpr const char* name = "AVX-512 BF16";
  static bool is_supported() { return processor().avx512_bf16; }
  static bool pays() { return !processor().is_intel; }  // Intel's runs at half the rate of a multiply-add
  static void accumulate(Bits& sum, Bits a, Bits b) {
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};

// See int8_kernel.h.
struct VnniQuads {
  static constexpr const char* name = "AVX-512 VNNI int8";
  static constexpr bool takes_unsigned_a = true;
  static bool is_supported() { return processor().avx512_vnni; }
  static bool pays() { return true; }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  }
};

// See byte_kernel.h.
struct BytePairs {
  static constexpr const char* name = "AVX-512 byte pairs";
  static constexpr bool takes_unsigned_a = true;
  static bool is_supported() { return true; }
  static bool pays() { return true; }
  static void accumulate_halves(Bits& sum, Bits a, Bits b) {
    Bits pairs;
    asm volatile("vpmaddubsw %3, %2, %1\n\tvpaddw %1, %0, %0" : "+v"(sum), "=&v"(pairs) : "v"(a), "v"(b));
  }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    Bits pairs;
    asm volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(a), "v"(b));
    asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(add_halves(pairs)));
  }
  static Bits add_halves(Bits x) {
    return reinterpret_cast<Bits>(_mm512_madd_epi16(reinterpret_cast<__m512i>(x), _mm512_set1_epi16(1)));
  }
};

using FewRowsAtoms = List<VnniQuads, BytePairs>;
using Int8Atoms = List<VnniQuads>;
using ExactQuadAtoms = List<VnniQuads>;
using Int16Atoms = List<Vnni>;
using BFloat16Atoms = List<DotBFloat16>;

}  // namespace imbrex::tile::cpu::isa
