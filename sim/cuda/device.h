// The simulated GPU, as its host sees it. It proves indexing and the logic of waits, and says nothing of speed.
#pragma once

#include <functional>
#include <vector>

#include "imbrex/tile/cuda/vocabulary.cuh"
#include "sim/fault.h"

namespace imbrex::sim::cuda {

struct Counters {
  Index launches = 0;
  Index bytes_read = 0, bytes_written = 0;  // of global memory
  Index narrow_bytes = 0;                   // those of them that moved in accesses of less than 16
  Index shared_bytes = 0;
  Index bank_conflicts = 0;  // the extra cycles
  Index matrix_loads = 0, matrix_products = 0;
  Index box_loads = 0, box_stores = 0, multicasts = 0;  // of TMA
  Index wgmma_multiply_adds = 0, tcgen05_multiply_adds = 0;
};

// A test plants a fault with this: each thread passes over its `number`th instruction of this kind.
struct Omission {
  enum class Kind : std::uint8_t { none, wait, barrier, phase_wait, product_wait, proxy_fence, release };

  Kind kind = Kind::none;
  int number = 0;
};

// These test what survives a broken kernel. IMBREX_SIM_FAULT names one, which each launch then has.
enum class InjectedFault : std::uint8_t { none, crash, hang, wrong };

struct Allocation {
  const void* data;
  std::size_t bytes;
};

struct Device {
  static int usual_architecture;

  int architecture = usual_architecture;
  int multiprocessors = 2;  // so few that a persistent block takes several tiles
  unsigned seed = 0;        // of the order of blocks, warps and lanes; each launch advances it
  Omission omission;
  InjectedFault injected = InjectedFault::none;
  Counters counters;
  std::vector<Allocation> memory;  // all that kernels may touch

  // The most that a block may have.
  int shared_bytes() const;

  // Returns when every block has run.
  void launch(tile::cuda::Grid grid, const std::function<void()>& kernel);
};

// Each host thread has its own.
Device& device();

}  // namespace imbrex::sim::cuda
