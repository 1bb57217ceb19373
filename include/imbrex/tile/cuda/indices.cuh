// What operators do with indices on the host, for indices that only the device can read.
#pragma once

#include <algorithm>

#include "imbrex/tile/cuda/memory.cuh"

namespace imbrex::tile::cuda {

struct CheckIndicesKernel : KernelLimits<256> {
  IndexWork work;

  IMBREX_DEVICE void operator()() const {
    const Shape& shape = work.shape;
    for (Index number = thread_in_grid(); number < shape.elements(); number += grid_threads()) {
      const Index row = number / shape.columns();
      const Place place{row / shape.rows(), row % shape.rows(), number % shape.columns()};
      const Index index =
          read(static_cast<const Index*>(work.indices.data) + offsets_of<1>(shape, &work.indices, place).at[0]);
      if ((index < 0 || index >= work.count) && index != work.allowed) trap("an index or a class is out of range");
      if (work.flat != nullptr) write(work.flat + number, index);
    }
  }
};

inline void check_indices(const Context& context, const IndexWork& work) {
  launch(context, grid_for(work.shape.elements(), CheckIndicesKernel::most_threads), CheckIndicesKernel{{}, work});
}

// Each word belongs to one thread, and every warp reads all the tokens in order. The lists are those of one thread.
struct LinkRowsKernel : KernelLimits<256> {
  LinkWork work;

  IMBREX_DEVICE void operator()() const {
    const Index self = thread_in_grid(), threads = grid_threads();
    for (Index word = self; word < work.words; word += threads) write(work.first + word, Index{-1});
    for (Index first = 0; first < work.tokens; first += warp_width) {
      const Index seen =
          first + lane_number() < work.tokens ? read(work.indices + first + lane_number()) : work.skipped;
      const std::uint32_t ours = ballot(seen != work.skipped && seen % threads / warp_width == self / warp_width);
      for (int lane = 0; lane < warp_width && ours >> lane != 0; ++lane) {
        if ((ours >> lane & 1) != 0) link(first + lane, self, threads);
      }
    }
  }

  IMBREX_DEVICE void link(Index token, Index self, Index threads) const {
    const Index word = read(work.indices + token);
    if (word % threads != self) return;
    write(work.next + token, read(work.first + word));
    write(work.first + word, token);
  }
};

inline void link_rows(const Context& context, const LinkWork& work) {
  constexpr Index most_threads = 1 << 14;
  launch(context, grid_for(std::min(work.words, most_threads), LinkRowsKernel::most_threads), LinkRowsKernel{{}, work});
}

}  // namespace imbrex::tile::cuda
