// A bias gradient as a pass of its own, for GEMMs in which no thread sees the operands.
#pragma once

#include "imbrex/tile/cuda/partial_sums.cuh"

namespace imbrex::tile::cuda {

struct BiasGradientKernel : KernelLimits<128> {
  static constexpr Index part_k = 64;

  AnyMatrix operand;  // lanes by K
  Index lanes, size_k;
  float* partials;

  IMBREX_DEVICE void operator()() const {
    for (Index task = thread_in_grid(); task < lanes * ceil_div(size_k, part_k); task += grid_threads()) {
      const Index first = task / lanes * part_k;
      const void* line = operand.from(task % lanes, 0).data;
      float total = 0;
      for (Index k = first; k < first + part_k && k < size_k; ++k)
        total += read_element(line, operand.format, k * operand.column_stride);
      write(partials + task, total);
    }
  }
};

inline void sum_bias_gradient(const Context& context, const GemmWork& work) {
  if (work.bias_gradient == nullptr) return;
  const Shape& shape = work.result.shape;
  Shape sums;
  const Index lanes = sums.sizes[column_axis] = work.sums_b ? shape.columns() : shape.rows();
  const Index parts = ceil_div(work.size_k, BiasGradientKernel::part_k);
  Temporaries temporaries(context);
  const BiasGradientKernel kernel{{},
                                  work.sums_b ? work.b.any_matrix(shape, 0).transposed() : work.a.any_matrix(shape, 0),
                                  lanes,
                                  work.size_k,
                                  temporaries.take<float>(parts * lanes)};
  launch(context, grid_for(parts * lanes, BiasGradientKernel::most_threads), kernel);
  add_partial_sums(context, kernel.partials, 1, parts, sums, {work.bias_gradient, {0, 0, 0, 0, 0, 0, 0, 1}});
}

}  // namespace imbrex::tile::cuda
