// Loads and stores of the 16-bit formats, and of elements whose format is known only at run time.
#pragma once

#include "imbrex/tile/cpu/vector_pair.h"
#include "imbrex/tile/half.h"
#include "imbrex/tile/view.h"

namespace imbrex::tile::cpu {

namespace detail {

using Halves = std::uint16_t __attribute__((vector_size(sizeof(isa::Floats))));

// Packs the high halves of both vectors' lanes into one vector, in order.
template <int... Lane>
Halves high_halves(Bits low, Bits high, std::integer_sequence<int, Lane...> /*lanes*/) {
  const auto a = reinterpret_cast<Halves>(low.raw), b = reinterpret_cast<Halves>(high.raw);
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * Lane + 1)...);
#else
  return __builtin_shuffle(a, b, Halves{(2 * Lane + 1)...});
#endif
}

// Broadcasts a constant straight from memory. In a branch of a loop, GCC would build it anew in a general register each
// time, and moving it from there takes the ports that the conversion is short of.
template <std::uint32_t Value>
Bits loaded_constant() {
  static constexpr std::uint32_t value = Value;
  const std::uint32_t* address = &value;
  asm("" : "+r"(address));
  return *address;
}

}  // namespace detail

inline Floats load(const BFloat16* from) { return BFloat16::widen(Bits(isa::load_shorts(from))); }
inline void store(BFloat16* to, Floats x) { isa::store_shorts(to, BFloat16::narrow(x).raw); }

// Rounds two vectors as BFloat16::narrow does, and returns the one vector that holds them. AVX-512 BF16 has an
// instruction for it, but that flushes subnormal numbers.
inline Floats packed_bfloat16(VectorPair<Floats> x) {
  const Bits one = detail::loaded_constant<1>(), below_half = detail::loaded_constant<0x7fff>();
  const auto rounded = [&](Floats value) {
    const Bits bits = to_bits(value);
    return to_bits(
        where(value <= infinity, from_bits(bits + below_half + ((bits >> 16) & one)), from_bits(Bits(0x7fc00000U))));
  };
  return reinterpret_cast<isa::Floats>(
      detail::high_halves(rounded(x.low), rounded(x.high), std::make_integer_sequence<int, 2 * width>{}));
}

#ifdef IMBREX_CONVERTS_FLOAT16
inline Floats load(const Float16* from) { return isa::load_float16(from); }
inline void store(Float16* to, Floats x) { isa::store_float16(to, x.raw); }
#else
inline Floats load(const Float16* from) { return Float16::widen(Bits(isa::load_shorts(from))); }
inline void store(Float16* to, Floats x) { isa::store_shorts(to, Float16::narrow(x).raw); }
#endif

// Through a buffer, since few instruction sets can mask narrow elements.
template <class T>
[[gnu::noinline]] Floats load_first(const T* from, int count) {
  if (count == width) return load(from);
  T elements[width] = {};
  std::memcpy(elements, from, count * sizeof(T));
  return load(elements);
}

template <class T>
[[gnu::noinline]] void store_first(T* to, Floats x, int count) {
  if (count == width) return store(to, x);
  T elements[width];
  store(elements, x);
  std::memcpy(to, elements, count * sizeof(T));
}

// Calls `use` with the matrix as one of its own element type.
template <class Use>
void with_elements(AnyMatrix matrix, Use use) {
  switch (matrix.format) {
    case Format::float32: return use(matrix.as<float>());
    case Format::bfloat16: return use(matrix.as<BFloat16>());
    case Format::float16: return use(matrix.as<Float16>());
  }
}

inline AnyMatrix any(Matrix<const float> matrix) {
  return {const_cast<float*>(matrix.data), matrix.row_stride, matrix.column_stride};
}

}  // namespace imbrex::tile::cpu
