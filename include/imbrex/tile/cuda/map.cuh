// A plain `map` schedule: one element to a thread. It is compiled to keep the kernels portable, and has not been run.
#pragma once

#include <utility>

#include "imbrex/tile/context.h"
#include "imbrex/tile/cuda/cursor.cuh"

namespace imbrex::tile::cuda {

template <class Body, class... Tags, std::size_t... I>
__device__ void map_grid(const Body& body, const Work& work, List<Tags...> tags,
                         std::index_sequence<I...> /*numbers*/) {
  const Shape& shape = work.shape;
  const Index step = Index{gridDim.x} * block_threads;
  for (Index element = Index{blockIdx.x} * block_threads + threadIdx.x; element < shape.elements(); element += step) {
    const Index column = element % shape.columns(), row = element / shape.columns();
    map_elements(body, tags, Cursor{0},
                 pointer_to<Tags>(work.operands[I], shape, row / shape.rows(), row % shape.rows(), column)...);
  }
}

template <class Body>
__global__ void map_kernel(Body body, Work work) {
  using Operands = typename Body::Operands;
  map_grid(body, work, Operands{}, std::make_index_sequence<Operands::size>{});
}

template <class Body>
void map(const Context& context, const Body& body, const Work& work) {
  const unsigned blocks = blocks_for(ceil_div(work.shape.elements(), block_threads));
  map_kernel<<<blocks, block_threads, 0, static_cast<cudaStream_t>(context.stream)>>>(body, work);
  check_launch();
}

}  // namespace imbrex::tile::cuda
