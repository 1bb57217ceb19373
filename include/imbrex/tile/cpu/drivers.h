// The bulk of each schedule, which does not depend on the kernel. A target compiles it once, and a user's kernel
// borrows it, so that only the body has to be compiled. The two sides may have vectors of different widths.
#pragma once

#include "imbrex/tile/cpu/attention/score_function.h"
#include "imbrex/tile/cpu/prefetcher.h"
#include "imbrex/tile/cpu/rows/map.h"
#include "imbrex/tile/cpu/rows/rows.h"
#include "imbrex/tile/tile.h"

namespace imbrex::tile::cpu {

struct Drivers {
  Foreign<void(const Context&, const TileFunction&, const Work&)> map;
  Foreign<void(const Context&, const ChunkFunction&, const Work&)> rows;
  Foreign<void(const Context&, const TileFunction*, const GemmWork&)> gemm;
  Foreign<void(const Context&, const void* plain_body, ScoreFunction, const AttentionWork&)> attention;
  Foreign<void(const Context&, const void* plain_body, ScoreFunction, const AttentionBackwardWork&)> attention_backward;

  // A `grid` kernel's tiles call these.
  void (*stage)(AnyMatrix from, Index rows, Index columns, float* to, Index to_stride);
  void (*unstage)(const float* from, Index from_stride, Index rows, Index columns, AnyMatrix to);
  void (*multiply)(TileMemory c, TileMemory a, TileMemory b, Prefetcher&);
};

}  // namespace imbrex::tile::cpu
