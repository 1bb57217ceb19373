#include "imbrex/tile/cuda/map_list.cuh"
#include "targets/cuda/parts.h"

namespace imbrex::cuda_parts {

template <class... Bodies, class... Updates>
void add_maps(Target& target, List<Bodies...> /*bodies*/, List<Updates...> /*updates*/) {
  (target.set(&tile::cuda::map<Bodies>), ...);
  (target.set(&tile::cuda::map_list<Updates>), ...);
}

void add_maps(Target& target) { add_maps(target, kernels::MapBodies<float>{}, kernels::Updates<float>{}); }

}  // namespace imbrex::cuda_parts
