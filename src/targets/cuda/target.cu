#include "imbrex/tile/cuda/hopper/fp8.cuh"
#include "imbrex/tile/cuda/indices.cuh"
#include "imbrex/tile/cuda/main_loop.cuh"
#include "targets/cuda/parts.h"

const imbrex::Target* imbrex_target() {
  using namespace imbrex;
  namespace cuda = tile::cuda;
  static const Target target = [] {
    Target table(
        with_gpu_traits({nullptr, nullptr, cuda::architecture, cuda::check_indices, cuda::link_rows, cuda::has_fp8},
                        cuda::largest_head));
    cuda_parts::add_maps(table);
    cuda_parts::add_rows(table);
    cuda_parts::add_gemms(table);
    cuda_parts::add_attention(table);
    cuda_parts::add_attention_backward(table);
    return table;
  }();
  return &target;
}
