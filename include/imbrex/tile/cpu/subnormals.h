// Intel's cores take over a hundred cycles for each multiplication that meets a subnormal number. There, and only for
// the length of a worker's tasks, such numbers count as zero.
#pragma once

#ifdef __SSE2__
#include <xmmintrin.h>
#endif

namespace imbrex::tile::cpu {

#ifdef __SSE2__

inline bool subnormals_are_slow() {
#ifdef IMBREX_WIDE_SHAPES
  return true;  // so that any machine tests it
#else
  return __builtin_cpu_is("intel");
#endif
}

class FlushedSubnormals {
 public:
  explicit FlushedSubnormals(bool is_allowed) : flushes_(is_allowed && subnormals_are_slow()) {
    constexpr unsigned of_results = 1U << 15, of_operands = 1U << 6;
    if (!flushes_) return;
    callers_mode_ = _mm_getcsr();
    _mm_setcsr(callers_mode_ | of_results | of_operands);
  }

  FlushedSubnormals(const FlushedSubnormals&) = delete;
  FlushedSubnormals& operator=(const FlushedSubnormals&) = delete;

  ~FlushedSubnormals() {
    if (flushes_) _mm_setcsr(callers_mode_);
  }

 private:
  bool flushes_;
  unsigned callers_mode_ = 0;
};

#else

struct FlushedSubnormals {
  explicit FlushedSubnormals(bool /*is_allowed*/) {}
};

#endif

}  // namespace imbrex::tile::cpu
