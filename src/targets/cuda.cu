#include "imbrex/tile/cuda/schedules.cuh"
#include "targets/target.h"

const imbrex::Target* imbrex_target() {
  namespace cuda = imbrex::tile::cuda;
  static const imbrex::Target target{cuda::Schedules<imbrex::kernels::Epilogues<float>>{},
                                     imbrex::with_gpu_traits({nullptr, nullptr, cuda::architecture, cuda::check_indices,
                                                              cuda::link_rows, cuda::has_fp8},
                                                             cuda::largest_head)};
  return &target;
}
