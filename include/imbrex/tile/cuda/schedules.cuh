// The CUDA target.
#pragma once

#include "imbrex/tile/cuda/attention_backward.cuh"
#include "imbrex/tile/cuda/gemm.cuh"
#include "imbrex/tile/cuda/grid.cuh"
#include "imbrex/tile/cuda/indices.cuh"
#include "imbrex/tile/cuda/map_list.cuh"
#include "imbrex/tile/cuda/rows.cuh"

namespace imbrex::tile::cuda {

template <class Epilogues>
struct Schedules {
  template <class Body>
  static constexpr auto map = &cuda::map<Body>;
  template <class Body>
  static constexpr auto rows = &cuda::rows<Body>;
  template <class Epilogue>
  static constexpr auto gemm = &cuda::gemm<Epilogues, Epilogue>;
  template <class Body>
  static constexpr auto attention = &cuda::attention<Body>;
  template <class Body>
  static constexpr auto attention_backward = &cuda::attention_backward<Body>;
  template <class Body>
  static constexpr auto grid = &cuda::grid<Body>;
};

}  // namespace imbrex::tile::cuda
