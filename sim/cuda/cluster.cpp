#include "sim/cuda/cluster.h"

namespace imbrex::sim::cuda {

Cluster::Cluster(Device& device, tile::cuda::Grid grid, unsigned seed) : first_(seed / 4) {
  for (int rank = 0; rank < grid.cluster_blocks; ++rank) blocks_.emplace_back(device, *this, rank, grid, seed + rank);
}

void Cluster::run(Index number, const std::function<void()>& kernel) {
  const auto size = static_cast<Index>(blocks_.size());
  arrivals = 0;
  for (Index rank = 0; rank < size; ++rank) blocks_[rank].start(number * size + rank, kernel);
  for (Index turn = first_, idle = 0; idle < size; ++turn) idle = blocks_[turn % size].advance() ? 1 : idle + 1;
  for (const Block& block : blocks_) block.check_end();
}

void Cluster::visit(unsigned rank, const std::function<void(Block&)>& visit) {
  Block& own = Block::current();
  if (rank >= blocks_.size()) own.fail("it reaches beyond its cluster");
  if (blocks_[rank].has_ended()) own.fail("it reaches a block of its cluster that has ended");
  blocks_[rank].make_current();
  visit(blocks_[rank]);
  own.make_current();
}

}  // namespace imbrex::sim::cuda
