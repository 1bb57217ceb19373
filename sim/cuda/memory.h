// A block's shared memory, and the checks and counts of every access.
#pragma once

#include <array>

#include "sim/cuda/device.h"

namespace imbrex::sim::cuda {

using tile::cuda::warp_width;

enum class Space : std::uint8_t { any, shared, global };

struct Access {
  const void* address;
  int bytes, alignment;
  bool writes;
  Space space = Space::any;
};

class Memory {
 public:
  Memory(Device& device, int shared_bytes);

  char* shared() { return reinterpret_cast<char*>(storage_.data()); }
  void poison_shared();

  // Returns what is wrong with it, or null.
  const char* admit(const Access& access, unsigned lane);

  // All the warp's lanes must have paused. Their nth accesses since the last pause count as one instruction.
  void count_conflicts();

 private:
  struct alignas(128) Line {
    char bytes[128];
  };

  struct Touch {
    int offset, bytes;
  };

  bool is_allocated(const Access& access);
  int conflicts_of(std::size_t instruction, int first_lane, int lanes) const;

  Device& device_;
  int shared_bytes_;
  std::vector<Line> storage_;
  std::array<std::vector<Touch>, warp_width> touches_;
  std::size_t longest_ = 0, last_allocation_ = 0;
};

}  // namespace imbrex::sim::cuda
