// Starts kernels through the CUDA runtime. Nothing here waits for the device, and every error is thrown.
#pragma once

#include <cuda_runtime.h>

#include <limits>
#include <stdexcept>
#include <string>

#include "imbrex/tile/cuda/vocabulary.cuh"

namespace imbrex::tile::cuda {

inline void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA error in imbrex: ") + cudaGetErrorString(status));
}

inline void select_device(const Context& context) {
  int current = 0;
  check(cudaGetDevice(&current));
  if (current != context.gpu) check(cudaSetDevice(context.gpu));
}

// Unless it is told that one block is enough, ptxas spills to fit more.
template <class Kernel>
__global__ __launch_bounds__(Kernel::most_threads, 1) void run(const __grid_constant__ Kernel kernel) {
#ifdef __CUDA_ARCH__
  if constexpr (Kernel::runs_on(__CUDA_ARCH__ / 10)) kernel();
#endif
}

struct EmptyKernel : KernelLimits<warp_width> {
  IMBREX_DEVICE void operator()() const {}
};

// That of the code which the device will run. It may be older than the device.
inline int architecture(const Context& context) {
  select_device(context);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, run<EmptyKernel>));
  return attributes.ptxVersion;
}

template <class Kernel>
void launch(const Context& context, Grid grid, const Kernel& kernel) {
  // Always the same allowance, because another thread may be about to launch this kernel with more.
  constexpr int without_asking = 48 << 10;
  if (grid.blocks > std::numeric_limits<int>::max()) check(cudaErrorInvalidConfiguration);
  select_device(context);
  if (grid.shared_bytes > without_asking) {
    int most = 0;
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, context.gpu));
    check(cudaFuncSetAttribute(run<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }
  run<<<static_cast<unsigned>(grid.blocks), grid.threads, grid.shared_bytes,
        static_cast<cudaStream_t>(context.stream)>>>(kernel);
  check(cudaGetLastError());
}

}  // namespace imbrex::tile::cuda
