// A streaming store of one cache line, for code that cannot wait half a second for the intrinsics to compile.
#pragma once

namespace imbrex::tile::cpu::isa {

#ifdef __AVX2__
constexpr bool streams_lines = true;

inline void stream_line(void* to, const void* from) {
#ifdef __AVX512F__
  using Vector = float __attribute__((vector_size(64), aligned(1), may_alias));
#else
  using Vector = float __attribute__((vector_size(32), aligned(1), may_alias));
#endif
  for (unsigned i = 0; i < 64 / sizeof(Vector); ++i)
    asm volatile("vmovntps %1, %0" : "=m"(static_cast<Vector*>(to)[i]) : "v"(static_cast<const Vector*>(from)[i]));
}

// Before another thread reads them.
inline void finish_lines() { asm volatile("sfence" ::: "memory"); }
#else
constexpr bool streams_lines = false;

inline void stream_line(void* /*to*/, const void* /*from*/) {}
inline void finish_lines() {}
#endif

}  // namespace imbrex::tile::cpu::isa
