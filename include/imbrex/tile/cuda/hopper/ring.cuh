// Stages that one side fills and the other empties, each with a barrier for either event.
#pragma once

#include "imbrex/tile/cuda/hopper/descriptors.cuh"

namespace imbrex::tile::cuda {

// A block's shared memory: the barriers' page, and then its tiles.
struct AlignedShared {
  static constexpr unsigned overhead = 2 * swizzle_bytes;

  IMBREX_DEVICE static char* start() { return shared_memory() + (0 - shared_address(shared_memory())) % swizzle_bytes; }
  IMBREX_DEVICE static Barrier* barriers() { return reinterpret_cast<Barrier*>(start()); }
  IMBREX_DEVICE static char* tiles(unsigned offset) { return start() + (swizzle_bytes + offset); }
};

// Each warp has a copy, which is its own place in the ring.
template <unsigned Stages>
class Ring {
 public:
  static constexpr unsigned barriers = 2 * Stages;

  IMBREX_DEVICE explicit Ring(Barrier* first) : first_(first) {}

  // For one thread, before a barrier of the block.
  IMBREX_DEVICE void init(unsigned emptiers) const {
    for (unsigned i = 0; i < barriers; ++i) init_barrier(first_ + i, i < Stages ? 1 : emptiers);
    fence_proxy();
  }

  IMBREX_DEVICE unsigned stage() const { return stage_; }
  IMBREX_DEVICE Barrier* full() const { return first_ + stage_; }
  IMBREX_DEVICE Barrier* empty() const { return first_ + Stages + stage_; }

  IMBREX_DEVICE void wait_until_full() const { wait_for_phase(full(), parity_); }
  IMBREX_DEVICE void wait_until_empty() const { wait_for_phase(empty(), parity_ ^ 1); }  // not in the first round

  // Each warp does so for itself, since its own products may be the last to finish.
  IMBREX_DEVICE void release() const {
    if (lane_number() == 0) arrive(empty());
    sync_warp();
  }

  IMBREX_DEVICE void advance() {
    if (++stage_ < Stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  Barrier* first_;
  unsigned stage_ = 0, parity_ = 0;
};

}  // namespace imbrex::tile::cuda
