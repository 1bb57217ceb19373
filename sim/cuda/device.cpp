#include "sim/cuda/device.h"

#include <string>

#include "sim/cuda/block.h"

namespace imbrex::sim::cuda {

int Device::usual_architecture = tile::cuda::ampere;

int Device::shared_bytes() const {
  switch (architecture) {
    case 75: return 64 << 10;
    case 80: return 163 << 10;
    case 90:
    case 100: return 227 << 10;
    default: return 99 << 10;
  }
}

void Device::launch(tile::cuda::Grid grid, const std::function<void()>& kernel) {
  if (grid.blocks < 1 || grid.threads < 1 || grid.threads > 1024 || grid.threads % warp_width != 0) {
    throw Fault("a launch of " + std::to_string(grid.blocks) + " blocks of " + std::to_string(grid.threads) +
                " threads");
  }
  if (grid.shared_bytes > shared_bytes()) {
    throw Fault("a launch wants " + std::to_string(grid.shared_bytes) + " bytes of shared memory, but sm_" +
                std::to_string(architecture) + " has " + std::to_string(shared_bytes()));
  }
  ++counters.launches;
  const bool backwards = seed / 2 % 2 == 1;
  Block block(*this, grid, seed++);
  for (Index i = 0; i < grid.blocks; ++i) block.run(backwards ? grid.blocks - 1 - i : i, kernel);
}

Device& device() {
  static thread_local Device own;
  return own;
}

}  // namespace imbrex::sim::cuda
