// The CPU's lane types, with the operations of lane.h. The compiler's flags choose the instruction set.
#pragma once

#include <cstring>
#include <utility>

#include "imbrex/tile/lane.h"

#if defined(IMBREX_WIDE_SHAPES)
#include "imbrex/tile/cpu/isa/wide.h"
#elif defined(__AVX512F__)
#include "imbrex/tile/cpu/isa/avx512.h"
#elif defined(__AVX2__)
#include "imbrex/tile/cpu/isa/avx2.h"
#elif defined(IMBREX_NEON)
#include "imbrex/tile/cpu/isa/neon.h"
#else
#include "imbrex/tile/cpu/isa/generic.h"
#endif

// Inlines all that a function calls, so that expressions dissolve into its loops. In test builds that takes minutes.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__) || defined(IMBREX_WIDE_SHAPES)
#define IMBREX_FLATTEN
#else
#define IMBREX_FLATTEN [[gnu::flatten]]
#endif

// Clang flattens only one level of calls, and would leave an unrolled loop's accumulators in memory.
#ifdef __clang__
#define IMBREX_DISSOLVE [[gnu::always_inline]] IMBREX_FLATTEN inline
#else
#define IMBREX_DISSOLVE
#endif

namespace imbrex::tile::cpu {

using isa::width;
constexpr Index line_floats = 16;  // in a cache line

template <class Visit, Index... Number>
IMBREX_DISSOLVE void unrolled([[maybe_unused]] Visit visit, std::integer_sequence<Index, Number...> /*numbers*/) {
  (visit(std::integral_constant<Index, Number>{}), ...);
}

// A loop whose counter is a constant from the start, so that the arrays it indexes live in registers.
template <Index Count, class Visit>
IMBREX_DISSOLVE void unrolled(Visit visit) {
  unrolled(visit, std::make_integer_sequence<Index, Count>{});
}

struct Mask {
  using Raw = std::int32_t __attribute__((vector_size(sizeof(isa::Floats))));
  Raw raw;

  friend Mask operator!(Mask a) { return {~a.raw}; }
  friend Mask operator&&(Mask a, Mask b) { return {a.raw & b.raw}; }
  friend Mask operator||(Mask a, Mask b) { return {a.raw | b.raw}; }
};

struct Bits {
  using Raw = isa::Bits;
  Raw raw;

  Bits(Raw raw) : raw(raw) {}
  Bits(std::uint32_t value) : raw(Raw{} + value) {}

  static Bits lane_numbers() {
    Raw numbers = {};
    for (int lane = 0; lane < width; ++lane) numbers[lane] = lane;
    return numbers;
  }

  friend Bits operator+(Bits a, Bits b) { return a.raw + b.raw; }
  friend Bits operator-(Bits a, Bits b) { return a.raw - b.raw; }
  friend Bits operator|(Bits a, Bits b) { return a.raw | b.raw; }
  friend Bits operator*(Bits a, Bits b) { return a.raw * b.raw; }
  friend Bits operator^(Bits a, Bits b) { return a.raw ^ b.raw; }
  friend Bits operator&(Bits a, Bits b) { return a.raw & b.raw; }
  friend Bits operator<<(Bits a, int count) { return a.raw << count; }
  friend Bits operator>>(Bits a, int count) { return a.raw >> count; }
  friend Mask operator==(Bits a, Bits b) { return {a.raw == b.raw}; }
  friend Mask operator!=(Bits a, Bits b) { return {a.raw != b.raw}; }
  friend Mask operator<(Bits a, Bits b) { return {a.raw < b.raw}; }
  friend Mask operator<=(Bits a, Bits b) { return {a.raw <= b.raw}; }
  friend Mask operator>(Bits a, Bits b) { return {a.raw > b.raw}; }
  friend Mask operator>=(Bits a, Bits b) { return {a.raw >= b.raw}; }
};

struct Floats {
  isa::Floats raw;

  Floats() = default;
  Floats(isa::Floats raw) : raw(raw) {}
  Floats(float value) : raw(value - isa::Floats{}) {}  // unlike adding zero, this is free and keeps -0

  friend Floats operator-(Floats a) { return -a.raw; }
  friend Floats operator+(Floats a, Floats b) { return a.raw + b.raw; }
  friend Floats operator-(Floats a, Floats b) { return a.raw - b.raw; }
  friend Floats operator*(Floats a, Floats b) { return a.raw * b.raw; }
  friend Floats operator/(Floats a, Floats b) { return a.raw / b.raw; }
  friend Mask operator==(Floats a, Floats b) { return {a.raw == b.raw}; }
  friend Mask operator!=(Floats a, Floats b) { return {a.raw != b.raw}; }
  friend Mask operator<(Floats a, Floats b) { return {a.raw < b.raw}; }
  friend Mask operator<=(Floats a, Floats b) { return {a.raw <= b.raw}; }
  friend Mask operator>(Floats a, Floats b) { return {a.raw > b.raw}; }
  friend Mask operator>=(Floats a, Floats b) { return {a.raw >= b.raw}; }
};

inline Bits to_bits(Floats x) { return reinterpret_cast<Bits::Raw>(x.raw); }
inline Floats from_bits(Bits bits) { return reinterpret_cast<isa::Floats>(bits.raw); }

inline Floats to_floats(Bits integers) {  // which are signed
  return __builtin_convertvector(reinterpret_cast<Mask::Raw>(integers.raw), isa::Floats);
}

inline Floats fma(Floats a, Floats b, Floats c) { return isa::fma(a.raw, b.raw, c.raw); }
inline Floats max(Floats a, Floats b) { return isa::max(a.raw, b.raw); }
inline Floats min(Floats a, Floats b) { return isa::min(a.raw, b.raw); }
inline Floats sqrt(Floats x) { return isa::sqrt(x.raw); }
inline Floats abs(Floats x) { return from_bits(to_bits(x) & 0x7fffffffU); }
inline Floats where(Mask condition, Floats yes, Floats no) { return condition.raw ? yes.raw : no.raw; }

inline Mask first_lanes(int count) { return Bits(count) > Bits::lane_numbers(); }

// A vector type, where memcpy would make the compiler assume that a store can change anything.
// NOLINTNEXTLINE(modernize-use-using): on an alias, Clang would ignore the alignment
typedef float UnalignedFloats __attribute__((vector_size(sizeof(isa::Floats)), aligned(alignof(float))));

inline Floats load(const float* from) { return isa::Floats(*reinterpret_cast<const UnalignedFloats*>(from)); }
inline Floats load(const std::uint8_t* from) { return to_floats(isa::load_bytes(from)); }
inline void store(float* to, Floats x) { *reinterpret_cast<UnalignedFloats*>(to) = x.raw; }

// The other lanes are zero, and their memory is not touched.
inline Floats load_first(const float* from, int count) { return isa::load_first(from, count); }
inline void store_first(float* to, Floats x, int count) { isa::store_first(to, x.raw, count); }

// A hint, so it may point past the end of an array. The address is formed as an integer for that reason.
template <class T>
void prefetch(const T* base, Index offset = 0) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(base) + offset * sizeof(T)));
  asm volatile("");  // GCC takes a function that only prefetches for one with no effect, and drops the calls of it.
}

}  // namespace imbrex::tile::cpu
