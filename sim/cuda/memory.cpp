#include "sim/cuda/memory.h"

#include <algorithm>
#include <cstring>

namespace imbrex::sim::cuda {
namespace {

constexpr int banks = 32, bank_bytes = 4;

bool holds(Allocation allocation, const void* address, std::size_t bytes) {
  const auto offset = reinterpret_cast<std::uintptr_t>(address) - reinterpret_cast<std::uintptr_t>(allocation.data);
  return offset < allocation.bytes && bytes <= allocation.bytes - offset;
}

}  // namespace

Memory::Memory(Device& device, int shared_bytes)
    : device_(device), shared_bytes_(shared_bytes), storage_(shared_bytes / sizeof(Line) + 1) {}

void Memory::poison_shared() { std::memset(shared(), poison, shared_bytes_); }

bool Memory::is_allocated(const Access& access) {
  const std::size_t count = device_.memory.size();
  for (std::size_t tried = 0; tried < count; ++tried) {
    if (holds(device_.memory[last_allocation_], access.address, access.bytes)) return true;
    if (++last_allocation_ == count) last_allocation_ = 0;
  }
  return false;
}

const char* Memory::admit(const Access& access, unsigned lane) {
  if ((reinterpret_cast<std::uintptr_t>(access.address) & (access.alignment - 1)) != 0) return "is misaligned";
  Counters& counters = device_.counters;
  if (access.space != Space::global &&
      holds({shared(), static_cast<std::size_t>(shared_bytes_)}, access.address, access.bytes)) {
    counters.shared_bytes += access.bytes;
    touches_[lane].push_back({static_cast<int>(static_cast<const char*>(access.address) - shared()), access.bytes});
    longest_ = std::max(longest_, touches_[lane].size());
    return nullptr;
  }
  if (access.space == Space::shared || !is_allocated(access)) return "is out of bounds";
  (access.writes ? counters.bytes_written : counters.bytes_read) += access.bytes;
  if (access.alignment < tile::cuda::chunk_bytes) counters.narrow_bytes += access.bytes;
  return nullptr;
}

// Lanes that want the same word share a cycle. Each other word of a bank takes one more.
int Memory::conflicts_of(std::size_t instruction, int first_lane, int lanes) const {
  int words[warp_width], count = 0, per_bank[banks] = {}, cycles = 1;
  for (int lane = first_lane; lane < first_lane + lanes; ++lane) {
    if (instruction >= touches_[lane].size()) continue;
    const int word = touches_[lane][instruction].offset / bank_bytes;
    int& others = per_bank[word % banks];
    if (others > 0 && std::find(words, words + count, word) != words + count) continue;
    words[count++] = word;
    cycles = std::max(cycles, ++others);
  }
  return cycles - 1;
}

void Memory::count_conflicts() {
  if (longest_ == 0) return;
  for (std::size_t instruction = 0; instruction < longest_; ++instruction) {
    int bytes = bank_bytes;
    for (const auto& touches : touches_)
      bytes = std::max(bytes, instruction < touches.size() ? touches[instruction].bytes : 0);
    const int lanes = banks * bank_bytes / bytes;  // wide accesses are served a part of the warp at a time
    for (int first = 0; first < warp_width; first += lanes)
      device_.counters.bank_conflicts += conflicts_of(instruction, first, lanes);
  }
  for (auto& touches : touches_) touches.clear();
  longest_ = 0;
}

}  // namespace imbrex::sim::cuda
