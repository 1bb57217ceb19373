#include "imbrex/tile/cuda/attention.cuh"
#include "targets/cuda/parts.h"

void imbrex::cuda_parts::add_attention(Target& target) {
  target.set(&tile::cuda::attention<kernels::Attention<float>>);
}
