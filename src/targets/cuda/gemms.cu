#include "imbrex/tile/cuda/gemm.cuh"
#include "targets/cuda/parts.h"

namespace imbrex::cuda_parts {

template <class... Epilogues>
void add_gemms(Target& target, List<Epilogues...> /*epilogues*/) {
  (target.set(&tile::cuda::gemm<List<Epilogues...>, Epilogues>), ...);
}

void add_gemms(Target& target) { add_gemms(target, kernels::Epilogues<float>{}); }

}  // namespace imbrex::cuda_parts
