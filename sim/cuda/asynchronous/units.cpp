#include "sim/cuda/asynchronous/units.h"

#include "sim/cuda/block.h"

namespace imbrex::sim::cuda {

Units& units_for(const char* instruction, int oldest, int newest) {
  Block& block = Block::current();
  const int architecture = block.device().architecture;
  if (architecture < oldest || architecture > newest)
    block.fail(instruction + (" does not exist on sm_" + std::to_string(architecture)));
  block.units().is_in_use = true;
  return block.units();
}

WarpState& running_warp() { return Block::current().units().warps[Block::current().thread().number / warp_width]; }

void refuse_unfinished_sums(const void* values, int bytes) {
  for (int at = 0; at + 4 <= bytes; at += 4) {
    std::uint32_t word = 0;
    std::memcpy(&word, static_cast<const char*>(values) + at, sizeof word);
    if ((word & 0x7fffffffU) == unfinished_sum) Block::current().fail("an accumulator was read before its wait");
  }
}

void Units::check_at_exit(const Block& block) const {
  if (!tensor_memory.words.empty()) block.fail("the block ends without releasing its tensor memory");
  for (const auto& [address, barrier] : barriers) {
    if (!barrier.loads.empty()) block.fail("the block ends with a load in flight");
  }
  for (const auto& [number, threads] : named_barriers) {
    if (threads.first % threads.second != 0) block.fail("the block ends with arrivals at a named barrier");
  }
  for (const auto& [thread, queue] : stores) {
    if (!queue.boxes.empty()) block.fail("the block ends with a store still reading its shared memory");
  }
  for (const auto& [number, warp] : warps) {
    if (!warp.products.empty()) block.fail("the block ends with a product in flight");
  }
}

}  // namespace imbrex::sim::cuda
