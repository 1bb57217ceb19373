// A block's threads, and the order in which they run.
//
// A lane runs until it needs its warp or its block. Warps run in bursts of random length, often as far as the next
// barrier, so one that is not made to wait does get ahead.
#pragma once

#include <array>
#include <deque>
#include <memory>
#include <random>
#include <string>

#include "sim/cuda/asynchronous/units.h"
#include "sim/cuda/device.h"
#include "sim/cuda/memory.h"
#include "sim/fibre.h"

namespace imbrex::sim::cuda {

// An instruction of a whole warp. Each lane passes its own arguments.
using Arguments = std::array<void*, warp_width>;
using Collective = void (*)(const Arguments&);

// Says what the warp still waits for, or is empty if it may go on.
using Condition = std::string (*)(const Arguments&);

struct Copy {
  void* to;
  const void* from;
  int bytes, group;
};

struct Thread {
  Fibre fibre;
  unsigned number = 0;
  Collective waits_in = nullptr;  // or null at a barrier
  Condition condition = nullptr;
  void* arguments = nullptr;
  std::deque<Copy> copies;  // issued, and not yet waited for
  int groups = 0;
  int omissible = 0;  // how many it has met of the kind that the device omits
};

class Cluster;

class Block {
 public:
  Block(Device& device, Cluster& cluster, int rank, tile::cuda::Grid grid, unsigned seed);

  void start(Index number, const std::function<void()>& kernel);
  bool advance();  // as far as it can alone; false if that is nowhere
  bool has_ended() const;
  void check_end() const;

  // The one whose thread is running.
  static Block& current();
  void make_current();

  Device& device() const { return device_; }
  Cluster& cluster() const { return cluster_; }
  Memory& memory() { return memory_; }
  Units& units() { return units_; }
  Thread& thread() const { return *running_; }
  const tile::cuda::Grid& grid() const { return grid_; }
  Index number() const { return number_; }

  // These are for the running thread.
  void meet_warp(Collective collective, void* arguments, Condition condition = nullptr) const;
  void meet_block() const;
  bool omits(Omission::Kind kind) const;
  [[noreturn]] void fail(const std::string& what) const;

 private:
  enum class State : std::uint8_t { ready, blocked, at_barrier, finished };

  State step(unsigned warp);
  Arguments arguments_of(unsigned warp) const;
  std::string try_collective(unsigned warp);
  bool run_ready_warps();
  bool wake_blocked_warp();
  bool pass_barrier();

  Device& device_;
  Cluster& cluster_;
  tile::cuda::Grid grid_;
  Memory memory_;
  Units units_;
  std::vector<std::unique_ptr<Thread>>& threads_;
  std::vector<State> warps_;
  std::string waits_;  // what the blocked warps wait for
  std::mt19937 random_;
  bool last_lane_first_;
  Index number_ = 0;
  Thread* running_ = nullptr;
};

}  // namespace imbrex::sim::cuda
