// How a persistent GEMM is shared between the multiprocessors: the tile, the cluster, and whether K is split.
#pragma once

#include <algorithm>

#include "imbrex/tile/cuda/gemm_operands.cuh"

namespace imbrex::tile::cuda {

constexpr unsigned tile_rows = 128, wide_tile = 256, narrow_tile = 128, stage_k = 64;

// A cluster's blocks take tiles that lie above each other, and each loads a part of B for all.
class GemmPlan {
 public:
  // With `splits`, this is Stream-K: each cluster takes an equal run of all the tiles' steps, and leaves partial sums.
  GemmPlan(const Shape& shape, Index size_k, int multiprocessors, unsigned columns, unsigned cluster_blocks,
           bool splits)
      : split_{TileOrder(shape, cluster_blocks * tile_rows, columns), static_cast<unsigned>(ceil_div(size_k, stage_k)),
               0},
        tiles_(shape.batch() * split_.order.per_matrix()),
        columns_(columns),
        cluster_blocks_(cluster_blocks),
        multiprocessors_(multiprocessors) {
    if (splits) split_.share = ceil_div(all_steps(), most_clusters());
  }

  IMBREX_KERNEL unsigned cluster_blocks() const { return cluster_blocks_; }
  IMBREX_KERNEL bool splits() const { return split_.share > 0; }
  unsigned columns() const { return columns_; }
  Index tiles() const { return tiles_; }
  const SplitK& split() const { return split_; }

  Index blocks() const {
    return cluster_blocks_ * (splits() ? ceil_div(all_steps(), split_.share) : std::min(tiles_, most_clusters()));
  }

  // The share of all multiprocessors' time in which they have a step to take.
  double occupancy() const {
    return static_cast<double>(all_steps() * cluster_blocks_) / static_cast<double>(longest_run() * multiprocessors_);
  }

  // Ranks the plans. A step's cycles are the Tensor Cores' peak, and the other constants are estimates.
  double estimated_cycles(bool stores_by_tma) const {
    constexpr double narrow_slowdown = 1.08, multicast_gain = 0.95, launch = 4000, bytes_per_cycle = 1700;
    const bool is_narrow = columns_ == narrow_tile;
    const double step = 4 * columns_ * (is_narrow ? narrow_slowdown : 1) * (cluster_blocks_ > 1 ? multicast_gain : 1);
    const double main_loops = step * static_cast<double>(longest_run());
    const double epilogue = (stores_by_tma ? 4 : 56) * columns_;
    if (splits()) {
      const Index partial_bytes = (tiles_ * cluster_blocks_ + blocks()) * tile_rows * columns_ * 4;
      return main_loops + epilogue + launch + static_cast<double>(partial_bytes) / bytes_per_cycle;
    }
    const double epilogues = epilogue * static_cast<double>(ceil_div(tiles_, most_clusters()));
    return is_narrow ? std::max(main_loops + epilogue, epilogues) : main_loops + epilogues;
  }

  // Calls visit(corner, first step, steps) for this block's tiles. In a split, the corner's entry is the part.
  template <class Visit>
  IMBREX_DEVICE void for_each_tile(Visit visit) const {
    const auto block = static_cast<unsigned>(block_number());
    const unsigned cluster = block / cluster_blocks_, steps = split_.steps;
    const unsigned stride = splits() ? 1 : static_cast<unsigned>(grid_blocks()) / cluster_blocks_;
    unsigned tile = splits() ? cluster * split_.share / steps : cluster, first = cluster * split_.share % steps;
    IMBREX_NO_UNROLL
    for (unsigned left = splits() ? split_.share : ~0U; tile < tiles_ && left > 0; tile += stride, first = 0) {
      const unsigned count = steps - first < left ? steps - first : left;
      Place corner = split_.order.corner(tile);
      corner.row += Index{block % cluster_blocks_} * tile_rows;
      if (splits()) {
        corner.entry = cluster - split_.first_share(tile);
        left -= count;
      }
      visit(corner, first, count);
    }
  }

  // Chooses among the plans that the chip's kernels can follow. Only Hopper's have narrow tiles and clusters.
  static GemmPlan fastest(const Shape& shape, Index size_k, int multiprocessors, bool is_hopper, bool stores_by_tma) {
    GemmPlan best(shape, size_k, multiprocessors, wide_tile, 1, false);
    for (const unsigned columns : {wide_tile, narrow_tile}) {
      for (unsigned blocks = 1; blocks <= (multiprocessors > 1 ? 2 : 1); ++blocks) {
        if (!is_hopper && (columns != wide_tile || blocks > 1)) continue;
        for (const bool splits : {false, true}) {
          const GemmPlan plan(shape, size_k, multiprocessors, columns, blocks, splits);
          // With more tiles than that, a split gains little, and blocks at different places along K share nothing in
          // L2.
          if (splits && (shape.batch() > 1 || plan.tiles_ >= 2 * plan.most_clusters() || plan.all_steps() >> 31 != 0))
            continue;
          if (plan.estimated_cycles(stores_by_tma) < best.estimated_cycles(stores_by_tma)) best = plan;
        }
      }
    }
    return best;
  }

 private:
  Index most_clusters() const { return multiprocessors_ / cluster_blocks_; }
  Index all_steps() const { return tiles_ * split_.steps; }
  Index longest_run() const { return splits() ? split_.share : ceil_div(tiles_, most_clusters()) * split_.steps; }

  SplitK split_;
  Index tiles_;
  unsigned columns_, cluster_blocks_;
  int multiprocessors_;
};

}  // namespace imbrex::tile::cuda
