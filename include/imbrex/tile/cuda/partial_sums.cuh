// Adds the partial sums that blocks have left, in an order that their number fixes. No kernel uses atomics.
#pragma once

#include "imbrex/tile/cuda/memory.cuh"

namespace imbrex::tile::cuda {

// A block takes 32 columns of one sum, and its warps share the terms.
struct PartialSumsKernel : KernelLimits<512> {
  const float* partials;  // by sum, term and column
  Index terms;
  Shape shape;
  View totals;  // the first row of each matrix

  IMBREX_DEVICE void operator()() const {
    const Index columns = shape.columns(), across = ceil_div(columns, warp_width);
    const Index sum = block_number() / across, column = block_number() % across * warp_width + lane_number();
    const unsigned warps = block_threads() / warp_width;
    float total = 0;
    for (Index term = warp_number(); column < columns && term < terms; term += warps)
      total += read(partials + (sum * terms + term) * columns + column);

    auto* exchange = reinterpret_cast<float*>(shared_memory());
    write(exchange + thread_number(), total);
    sync_block();
    if (warp_number() > 0 || column >= columns) return;
    for (unsigned other = thread_number() + warp_width; other < block_threads(); other += warp_width)
      total += read(exchange + other);
    write_element(entered(shape, totals, {sum, 0, column}).data, totals.format, 0, total);
  }
};

inline void add_partial_sums(const Context& context, const float* partials, Index sums, Index terms, const Shape& shape,
                             const View& totals) {
  const int threads = terms < 64 ? 2 * warp_width : PartialSumsKernel::most_threads;
  launch(context, {sums * ceil_div(shape.columns(), warp_width), threads, threads * int{sizeof(float)}},
         PartialSumsKernel{{}, partials, terms, shape, totals});
}

}  // namespace imbrex::tile::cuda
