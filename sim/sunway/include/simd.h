// The part of a compute core's vector interface that imbrex uses. Each operation is charged to the running core.
#pragma once

#include <cmath>

#include "sim/sunway/pipes.h"

// The vector is kept in halves, which every host has registers for.
struct floatv8 {
  using Half = float __attribute__((vector_size(16)));
  Half low, high;
};

namespace imbrex::sim::sunway {

template <class Operation, class... Vectors>
floatv8 compute(Operation operation, const Vectors&... vectors) {
  note_arithmetic(1);
  return {operation(vectors.low...), operation(vectors.high...)};
}

template <class Operation, class... Vectors>
floatv8 compute_slowly(Operation operation, const Vectors&... vectors) {
  note_division();
  return {operation(vectors.low...), operation(vectors.high...)};
}

inline void note_vector_access(const float* address, bool may_be_unaligned) {
  note_access(address, sizeof(floatv8));
  if (reinterpret_cast<std::uintptr_t>(address) % sizeof(floatv8) == 0) return;
  if (!may_be_unaligned) refuse_misaligned_vector();
  note_access(address, sizeof(floatv8));
}

inline floatv8 load_vector(const float* from, bool may_be_unaligned) {
  note_vector_access(from, may_be_unaligned);
  return {floatv8::Half{from[0], from[1], from[2], from[3]}, floatv8::Half{from[4], from[5], from[6], from[7]}};
}

inline void store_vector(const floatv8& x, float* to, bool may_be_unaligned) {
  note_vector_access(to, may_be_unaligned);
  for (int i = 0; i < 4; ++i) to[i] = x.low[i], to[i + 4] = x.high[i];
}

}  // namespace imbrex::sim::sunway

#define simd_load(vector, from) ((vector) = imbrex::sim::sunway::load_vector(from, false))
#define simd_loadu(vector, from) ((vector) = imbrex::sim::sunway::load_vector(from, true))
#define simd_store(vector, to) imbrex::sim::sunway::store_vector(vector, to, false)
#define simd_storeu(vector, to) imbrex::sim::sunway::store_vector(vector, to, true)

// Free: the schedules use it only to spread a constant, or a float whose load has been charged.
inline floatv8 simd_set_floatv8(float a, float b, float c, float d, float e, float f, float g, float h) {
  return {floatv8::Half{a, b, c, d}, floatv8::Half{e, f, g, h}};
}

#define IMBREX_UNARY(name, how, value)                                         \
  inline floatv8 name(floatv8 x) {                                             \
    return imbrex::sim::sunway::how([](floatv8::Half a) { return value; }, x); \
  }
#define IMBREX_BINARY(name, how, value)                                                            \
  inline floatv8 name(floatv8 x, floatv8 y) {                                                      \
    return imbrex::sim::sunway::how([](floatv8::Half a, floatv8::Half b) { return value; }, x, y); \
  }
#define IMBREX_TERNARY(name, value)                                                                                    \
  inline floatv8 name(floatv8 x, floatv8 y, floatv8 z) {                                                               \
    return imbrex::sim::sunway::compute([](floatv8::Half a, floatv8::Half b, floatv8::Half c) { return value; }, x, y, \
                                        z);                                                                            \
  }

IMBREX_UNARY(operator-, compute, -a)
IMBREX_UNARY(simd_vabss, compute, a < 0 ? -a : a + 0)
IMBREX_UNARY(simd_vsqrts, compute_slowly, (floatv8::Half{sqrtf(a[0]), sqrtf(a[1]), sqrtf(a[2]), sqrtf(a[3])}))
IMBREX_BINARY(operator+, compute, a + b)
IMBREX_BINARY(operator-, compute, a - b)
IMBREX_BINARY(operator*, compute, a* b)
IMBREX_BINARY(operator/, compute_slowly, a / b)
IMBREX_BINARY(simd_vfcmplts, compute, a < b ? floatv8::Half{} + 1 : floatv8::Half{})
IMBREX_BINARY(simd_vfcmpeqs, compute, a == b ? floatv8::Half{} + 1 : floatv8::Half{})
IMBREX_TERNARY(simd_vmas, a* b + c)  // rounded twice, which is the worse of what the vendor's header allows
IMBREX_TERNARY(simd_vfseleqs, a == 0 ? b : c)

#undef IMBREX_UNARY
#undef IMBREX_BINARY
#undef IMBREX_TERNARY
