#include "imbrex/tile/cuda/rows.cuh"
#include "targets/cuda/parts.h"

namespace imbrex::cuda_parts {

template <class... Bodies>
void add_rows(Target& target, List<Bodies...> /*bodies*/) {
  (target.set(&tile::cuda::rows<Bodies>), ...);
}

void add_rows(Target& target) { add_rows(target, kernels::RowsBodies<float>{}); }

}  // namespace imbrex::cuda_parts
