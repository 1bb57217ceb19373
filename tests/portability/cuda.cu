// Makes nvcc generate device code for every `map` and `rows` body in the catalogue.
#include <vector>

#include "imbrex/kernels/catalogue.h"
#include "imbrex/tile/cuda/map.cuh"
#include "imbrex/tile/cuda/rows.cuh"

namespace imbrex {

template <class... Maps, class... Rows>
std::vector<const void*> launchers(List<Maps...> /*maps*/, List<Rows...> /*rows*/) {
  return {reinterpret_cast<const void*>(&tile::cuda::map<Maps>)...,
          reinterpret_cast<const void*>(&tile::cuda::rows<Rows>)...};
}

std::vector<const void*> all_launchers() {
  return launchers(kernels::MapBodies<float>{}, kernels::RowsBodies<float>{});
}

}  // namespace imbrex
