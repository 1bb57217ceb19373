// Compiles the drivers.
#pragma once

#include "imbrex/tile/cpu/attention/attention.h"
#include "imbrex/tile/cpu/drivers.h"
#include "imbrex/tile/cpu/gemm/gemm.h"

namespace imbrex::tile::cpu {

inline void multiply_tiles(TileMemory c, TileMemory a, TileMemory b, Prefetcher& prefetcher) {
  const Matrix<float> sums{c.data, c.stride, 1};
  multiply<Known<0, 1, 0>>({{a.data, a.stride, 1}, {b.data, b.stride, 1}, sums, a.columns, sums}, c.rows, c.columns,
                           prefetcher);
}

template <class Attention>
const Drivers& own_drivers() {
  using Body = WithModifier<Attention>;
  const auto forward = [](const Context& context, const void* plain, ScoreFunction modifier,
                          const AttentionWork& work) {
    run_attention(context, Body{*static_cast<const Attention*>(plain), modifier}, work);
  };
  const auto backward = [](const Context& context, const void* plain, ScoreFunction modifier,
                           const AttentionBackwardWork& work) {
    run_attention_backward(context, Body{*static_cast<const Attention*>(plain), modifier}, work);
  };
  static const Drivers drivers{map, rows, gemm, forward, backward, stage, unstage, multiply_tiles};
  return drivers;
}

}  // namespace imbrex::tile::cpu
