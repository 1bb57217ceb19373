#include "sim/cuda/device.h"

#include <chrono>
#include <cstdlib>
#include <string>
#include <thread>

#include "sim/cuda/cluster.h"

namespace imbrex::sim::cuda {
namespace {

InjectedFault injected_fault() {
  const char* setting = std::getenv("IMBREX_SIM_FAULT");  // NOLINT(concurrency-mt-unsafe)
  const std::string name = setting == nullptr ? "" : setting;
  if (name == "crash") return InjectedFault::crash;
  if (name == "hang") return InjectedFault::hang;
  if (name == "wrong") return InjectedFault::wrong;
  if (!name.empty()) throw Fault("IMBREX_SIM_FAULT must be crash, hang or wrong, but is " + name);
  return InjectedFault::none;
}

}  // namespace

int Device::usual_architecture = tile::cuda::ampere;

int Device::shared_bytes() const {
  switch (architecture) {
    case 70: return 96 << 10;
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
  if (grid.cluster_blocks != 1 && (architecture < tile::cuda::hopper || grid.blocks % grid.cluster_blocks != 0))
    throw Fault("a launch has clusters that the device lacks, or that do not divide its blocks");
  injected = injected_fault();
  if (injected == InjectedFault::crash) std::abort();
  if (injected == InjectedFault::hang) std::this_thread::sleep_for(std::chrono::hours(1));

  ++counters.launches;
  const bool backwards = seed / 2 % 2 == 1;
  Cluster cluster(*this, grid, seed++);
  const Index clusters = grid.blocks / grid.cluster_blocks;
  for (Index i = 0; i < clusters; ++i) cluster.run(backwards ? clusters - 1 - i : i, kernel);
}

Device& device() {
  static thread_local Device own;
  return own;
}

}  // namespace imbrex::sim::cuda
