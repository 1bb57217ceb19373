// The only place where a GPU and its simulator part. Everything else in this folder is compiled for both.
#pragma once

#ifdef __CUDACC__
#include "imbrex/tile/cuda/blackwell/ptx.cuh"
#include "imbrex/tile/cuda/hopper/ptx.cuh"
#include "imbrex/tile/cuda/hopper/wgmma.cuh"
#include "imbrex/tile/cuda/launch.cuh"
#include "imbrex/tile/cuda/ptx.cuh"
#else
#include "sim/cuda/asynchronous/instructions.h"
#include "sim/cuda/instructions.h"
#endif

namespace imbrex::tile::cuda {

IMBREX_DEVICE unsigned lane_number() { return thread_number() % warp_width; }
IMBREX_DEVICE unsigned warp_number() { return thread_number() / warp_width; }

// These serve kernels whose threads take one task after another.
IMBREX_DEVICE Index thread_in_grid() { return block_number() * block_threads() + thread_number(); }
IMBREX_DEVICE Index grid_threads() { return grid_blocks() * block_threads(); }

constexpr Index most_looping_blocks = 1 << 16;

inline Grid grid_for(Index tasks, int threads) {
  const Index blocks = ceil_div(tasks, threads);
  return {blocks < most_looping_blocks ? blocks : most_looping_blocks, threads};
}

}  // namespace imbrex::tile::cuda
