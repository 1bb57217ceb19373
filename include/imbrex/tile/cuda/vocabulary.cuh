// What the instruction wrappers speak of, on a GPU and in the simulator alike.
#pragma once

#include "imbrex/tile/context.h"
#include "imbrex/tile/half.h"

#ifdef __CUDACC__
#define IMBREX_DEVICE __device__ __forceinline__
#define IMBREX_OUTLINED __device__ __noinline__
#else
#define IMBREX_DEVICE inline
#define IMBREX_OUTLINED
#endif

// Inlines a large lambda around `wgmma`, which is serialised in any function but the kernel itself.
#define IMBREX_INLINED __attribute__((always_inline))

// An array stays in registers only if every loop over it is unrolled.
#ifdef __CUDA_ARCH__
#define IMBREX_UNROLL _Pragma("unroll")
#define IMBREX_NO_UNROLL _Pragma("unroll 1")
#else
#define IMBREX_UNROLL
#define IMBREX_NO_UNROLL
#endif

namespace imbrex::tile::cuda {

constexpr int warp_width = 32;
constexpr int chunk_bytes = 16;  // the widest access of one thread

// Compute capabilities, times ten.
constexpr int volta = 70, turing = 75, ampere = 80, hopper = 90, blackwell = 100, any_later = 1000;

// Registers that one instruction reads or writes together.
template <int Count>
struct alignas(4 * Count) Words {
  std::uint32_t at[Count];
};

// A thread's part of 16 x 8 sums: two adjacent columns of one row, and the same of the row 8 below.
struct Accumulator {
  float at[4];
};

struct Tf32 {};

struct E4M3 {
  static constexpr float largest = 448;
};

struct E5M2 {
  static constexpr float largest = 57344;
};

constexpr int group_warps = 4, group_threads = group_warps * warp_width;  // a warpgroup

// An `mbarrier`, in shared memory.
struct Barrier {
  std::uint64_t state;
};

// What TMA is told of a tensor of 16-bit elements. A box is 64 columns of some rows, and is swizzled in shared memory.
struct TensorLayout {
  static constexpr int rank = 5, box_columns = 64;

  void* data;
  std::uint64_t sizes[rank];        // the columns come first
  std::uint64_t strides[rank - 1];  // in bytes, from the rows on
  std::uint32_t box_rows;
};

struct alignas(128) TensorMap {
  std::uint64_t opaque[16];
};

struct Coordinates {
  int at[TensorLayout::rank];
};

// A kernel is a struct of its arguments, with an `operator()` that each thread runs and these constants.
template <int MostThreads, int Oldest = volta, int Newest = any_later>
struct KernelLimits {
  static constexpr int most_threads = MostThreads;
  static constexpr bool is_specific = Oldest >= hopper;  // it needs sm_90a or sm_100a, which no other chip runs

  IMBREX_KERNEL static constexpr bool runs_on(int architecture) {
    return architecture >= Oldest && architecture <= Newest;
  }
};

struct Grid {
  Index blocks;
  int threads;
  int shared_bytes = 0;
  int cluster_blocks = 1;  // adjacent blocks that run together, and can reach each other's shared memory
};

}  // namespace imbrex::tile::cuda
