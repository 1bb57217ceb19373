// On a GPU the lane type is one float, and a cursor is one thread's element.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>

#include "imbrex/tile/element.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cuda {

constexpr int warp_width = 32;
constexpr int block_threads = 256;
constexpr Index most_blocks = 1 << 16;  // a larger problem makes each block loop

struct Cursor {
  using Floats = float;
  Index column;

  template <class T>
  IMBREX_KERNEL float load(const T* row) const {
    return static_cast<float>(row[column]);
  }

  IMBREX_KERNEL std::uint32_t load(Counter counter) const {
    return counter.first + static_cast<std::uint32_t>(column) * counter.step;
  }

  template <class T>
  IMBREX_KERNEL void store(T* row, float x) const {
    if (row != nullptr) row[column] = static_cast<T>(x);
  }
};

// What a cursor reads an operand through, from the given element on.
template <class Tag>
__device__ auto pointer_to(const View& view, const Shape& shape, Index entry, Index row, Index column) {
  const Index offset = view.offset(shape, entry) + row * view.row_stride() + column * view.column_stride();
  if constexpr (Tag::role == Role::position) {
    return Counter{static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(view.column_stride())};
  } else {
    return static_cast<typename Tag::Element*>(view.data) + offset;
  }
}

inline unsigned blocks_for(Index tasks) { return static_cast<unsigned>(tasks < most_blocks ? tasks : most_blocks); }

inline void check_launch() {
  const cudaError_t status = cudaGetLastError();
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

}  // namespace imbrex::tile::cuda
