// Blocks that run at the same time. Each goes as far as it can before the next has a turn.
#pragma once

#include "sim/cuda/block.h"

namespace imbrex::sim::cuda {

class Cluster {
 public:
  Cluster(Device& device, tile::cuda::Grid grid, unsigned seed);

  void run(Index number, const std::function<void()>& kernel);

  // Calls visit(block) as that block, which must not have ended.
  void visit(unsigned rank, const std::function<void(Block&)>& visit);

  Index threads() const { return static_cast<Index>(blocks_.size()) * blocks_[0].grid().threads; }

  Index arrivals = 0;  // of threads at the cluster's barrier, so far

 private:
  std::deque<Block> blocks_;
  unsigned first_;
};

}  // namespace imbrex::sim::cuda
