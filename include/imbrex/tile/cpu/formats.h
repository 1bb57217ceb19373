// Loads and stores of the 16-bit formats, and of elements whose format is known only at run time.
#pragma once

#include "imbrex/tile/cpu/lanes.h"
#include "imbrex/tile/half.h"
#include "imbrex/tile/view.h"

namespace imbrex::tile::cpu {

inline Floats load(const BFloat16* from) { return BFloat16::widen(Bits(isa::load_shorts(from))); }
inline void store(BFloat16* to, Floats x) { isa::store_shorts(to, BFloat16::narrow(x).raw); }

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
  T elements[width] = {};
  std::memcpy(elements, from, count * sizeof(T));
  return load(elements);
}

template <class T>
[[gnu::noinline]] void store_first(T* to, Floats x, int count) {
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
