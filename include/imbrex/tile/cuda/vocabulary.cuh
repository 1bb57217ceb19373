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
constexpr int turing = 75, ampere = 80, any_later = 1000;

// Registers that one instruction reads or writes together.
template <int Count>
struct alignas(4 * Count) Words {
  std::uint32_t at[Count];
};

// A thread's part of 16 x 8 sums: two adjacent columns of one row, and the same of the row 8 below.
struct Sums {
  float at[4];
};

struct Tf32 {};

// A kernel is a struct of its arguments, with an `operator()` that each thread runs and these constants.
template <int MostThreads, int Oldest = turing, int Newest = any_later>
struct KernelLimits {
  static constexpr int most_threads = MostThreads;

  IMBREX_KERNEL static constexpr bool runs_on(int architecture) {
    return architecture >= Oldest && architecture <= Newest;
  }
};

struct Grid {
  Index blocks;
  int threads;
  int shared_bytes = 0;
};

}  // namespace imbrex::tile::cuda
