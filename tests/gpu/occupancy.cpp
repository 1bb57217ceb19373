// Prints the share of an H100's multiprocessors that the GEMM's plan keeps busy, for each M, N and K of its input.
#include <iostream>

#include "imbrex/tile/cuda/hopper/gemm_plan.cuh"

int main() {
  constexpr int multiprocessors = 132;
  for (imbrex::Index m = 0, n = 0, k = 0; std::cin >> m >> n >> k;) {
    const auto plan = imbrex::tile::cuda::GemmPlan::fastest({{1, 1, 1, 1, 1, 1, m, n}}, k, multiprocessors, true, true);
    std::cout << plan.occupancy() << '\n';
  }
}
