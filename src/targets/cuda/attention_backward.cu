#include "imbrex/tile/cuda/attention_backward.cuh"
#include "targets/cuda/parts.h"

void imbrex::cuda_parts::add_attention_backward(Target& target) {
  target.set(&tile::cuda::attention_backward<kernels::Attention<float>>);
}
