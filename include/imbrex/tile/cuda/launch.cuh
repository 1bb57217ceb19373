// Starts kernels through the CUDA runtime. Nothing here waits for the device, and every error is thrown.
#pragma once

#include <cuda.h>
#include <cuda_runtime.h>

#include <limits>
#include <stdexcept>
#include <string>

#include "imbrex/tile/cuda/launch_log.cuh"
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

#if defined(__CUDA_ARCH_FEAT_SM90_ALL) || defined(__CUDA_ARCH_FEAT_SM100_ALL)
constexpr bool is_specific_code = true;
#else
constexpr bool is_specific_code = false;
#endif

// Unless it is told that one block is enough, ptxas spills to fit more.
template <class Kernel>
__global__ __launch_bounds__(Kernel::most_threads, 1) void run(const __grid_constant__ Kernel kernel) {
#ifdef __CUDA_ARCH__
  if constexpr (Kernel::runs_on(__CUDA_ARCH__ / 10) && (is_specific_code || !Kernel::is_specific)) kernel();
#endif
}

// No attribute tells sm_90a from sm_90, so this kernel's limit does.
template <class = void>
__global__ __launch_bounds__(is_specific_code ? 2 * warp_width : warp_width) void probe_kernel() {}

inline cudaFuncAttributes loaded_code(const Context& context) {
  select_device(context);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, probe_kernel<>));
  return attributes;
}

// That of the code which the device will run. It may be older than the device.
inline int architecture(const Context& context) { return loaded_code(context).ptxVersion; }

// `hopper` or `blackwell` if that code has the chip's own instructions, and otherwise zero.
inline int specific_architecture(const Context& context) {
  const cudaFuncAttributes code = loaded_code(context);
  return code.maxThreadsPerBlock > warp_width ? code.ptxVersion : 0;
}

inline int multiprocessors(const Context& context) {
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, context.gpu));
  return count;
}

// Through the runtime, so that nothing links against the driver.
inline TensorMap make_tensor_map(const TensorLayout& layout) {
  static const auto encode = [] {
    void* entry = nullptr;
#if CUDART_VERSION >= 12050
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &entry, 12000, cudaEnableDefault, nullptr));
#else
    check(cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &entry, cudaEnableDefault, nullptr));
#endif
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(entry);
  }();
  const cuuint32_t box[] = {TensorLayout::box_columns, layout.box_rows, 1, 1, 1}, steps[] = {1, 1, 1, 1, 1};
  CUtensorMap encoded{};
  if (encode == nullptr ||
      encode(&encoded, CU_TENSOR_MAP_DATA_TYPE_UINT16, TensorLayout::rank, layout.data, layout.sizes, layout.strides,
             box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) != CUDA_SUCCESS)
    throw std::runtime_error("CUDA error in imbrex: the driver refused a tensor map");
  TensorMap map;
  static_assert(sizeof map == sizeof encoded);
  memcpy(&map, &encoded, sizeof map);

  // Drivers up to 13.1 set bit 85 for a tensor under 128 KB, and Blackwell then faults beyond its end. Hopper ignores
  // the bit. A later driver may give it another meaning, so there it stays.
  int driver = 0;
  check(cudaDriverGetVersion(&driver));
  std::uint64_t bytes = 2 * layout.sizes[0];
  for (int axis = 1; axis < TensorLayout::rank; ++axis) bytes += (layout.sizes[axis] - 1) * layout.strides[axis - 1];
  if (driver <= 13010 && bytes < 128 << 10) map.opaque[1] &= ~(std::uint64_t{1} << 21);
  return map;
}

template <class Kernel>
void launch(const Context& context, Grid grid, const Kernel& kernel) {
  // Always the same allowance, because another thread may be about to launch this kernel with more.
  constexpr int without_asking = 48 << 10;
  if (grid.blocks > std::numeric_limits<int>::max()) check(cudaErrorInvalidConfiguration);
  select_device(context);
  log_launch(typeid(Kernel));
  if (grid.shared_bytes > without_asking) {
    int most = 0;
    check(cudaDeviceGetAttribute(&most, cudaDevAttrMaxSharedMemoryPerBlockOptin, context.gpu));
    check(cudaFuncSetAttribute(run<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, most));
  }
  cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster_blocks), 1, 1};
  const cudaLaunchConfig_t config{dim3(grid.blocks),
                                  dim3(grid.threads),
                                  static_cast<std::size_t>(grid.shared_bytes),
                                  static_cast<cudaStream_t>(context.stream),
                                  &cluster,
                                  grid.cluster_blocks > 1 ? 1U : 0U};
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(&run<Kernel>), arguments));
}

}  // namespace imbrex::tile::cuda
