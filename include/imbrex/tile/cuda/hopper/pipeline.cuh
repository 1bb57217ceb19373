// How a block's producer warp and its two consumer warpgroups wait for each other.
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

// Stages that one side fills and the other empties, each with a barrier for either event. Each warp has a copy, which
// is its own place among the stages.
template <unsigned Stages>
class Pipeline {
 public:
  static constexpr unsigned barriers = 2 * Stages;

  IMBREX_DEVICE explicit Pipeline(Barrier* first) : first_(first) {}

  // One thread calls this, before a barrier of the block or the cluster.
  IMBREX_DEVICE void init(unsigned releases) const {
    for (unsigned i = 0; i < barriers; ++i) init_barrier(first_ + i, i < Stages ? 1 : releases);
    fence_proxy();
  }

  IMBREX_DEVICE unsigned stage() const { return stage_; }
  IMBREX_DEVICE Barrier* full() const { return first_ + stage_; }
  IMBREX_DEVICE Barrier* empty() const { return first_ + Stages + stage_; }

  IMBREX_DEVICE void wait_until_full() const { wait_for_phase(full(), parity_); }
  IMBREX_DEVICE void wait_until_empty() const { wait_for_phase(empty(), parity_ ^ 1); }  // not in the first round

  // The producer calls this. One lane calls load(stage, barrier), and so many bytes must then land.
  template <class Load>
  IMBREX_DEVICE void fill(unsigned bytes, Load load) {
    wait_until_empty();
    if (lane_number() == 0) {
      arrive_expecting(full(), bytes);
      load(stage_, full());
    }
    sync_warp();
    advance();
  }

  // Each warp does so for itself, since its own products may be the last to finish.
  IMBREX_DEVICE void release() const {
    if (lane_number() == 0) arrive(empty());
    sync_warp();
  }

  // Tells every block that loads a part of the stage.
  IMBREX_DEVICE void release_in_cluster(unsigned blocks) const {
    if (lane_number() < blocks) arrive_in_block(empty(), lane_number());
    sync_warp();
  }

  IMBREX_DEVICE void advance() {
    if (++stage_ < Stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

  IMBREX_DEVICE void skip(unsigned stages) {
    parity_ ^= (stage_ + stages) / Stages % 2;
    stage_ = (stage_ + stages) % Stages;
  }

 private:
  Barrier* first_;
  unsigned stage_ = 0, parity_ = 0;
};

constexpr unsigned consumers = 2, consumer_threads = consumers * group_threads,
                   consumer_warps = consumers * group_warps;
using WarpSpecialised = KernelLimits<group_threads + consumer_threads, hopper, hopper>;

// One warp of the first warpgroup calls produce(). That warpgroup gives all but `ProducerRegisters` to the others,
// which call consume(0) and consume(1).
template <int ProducerRegisters, class Produce, class Consume>
IMBREX_DEVICE void take_roles(Produce produce, Consume consume) {
  constexpr int at_launch = 168;
  const unsigned group = shuffle(thread_number() / group_threads, 0);  // which tells the compiler that it is uniform
  if (group == 0) {
    lower_registers<ProducerRegisters>();
    if (warp_number() == 0) produce();
  } else {
    raise_registers<at_launch + (at_launch - ProducerRegisters) / consumers>();
    consume(group - 1);
  }
}

// The first of a warp's 16 rows among its warpgroup's 64.
IMBREX_DEVICE unsigned row_in_group() { return warp_number() % group_warps * 16; }

// The consumers start their products in turn, so that one has the Tensor Cores while the other does everything else.
class PingPong {
 public:
  IMBREX_DEVICE explicit PingPong(unsigned consumer) : consumer_(consumer) {
    if (consumer == 1) pass_turn();
  }

  IMBREX_DEVICE void take_turn() const { sync_some(1 + consumer_, consumer_threads); }
  IMBREX_DEVICE void pass_turn() const { arrive_among_some(2 - consumer_, consumer_threads); }

  // Leaves no arrival behind.
  IMBREX_DEVICE void finish(unsigned next_consumer) const {
    if (consumer_ == next_consumer) take_turn();
  }

 private:
  unsigned consumer_;
};

}  // namespace imbrex::tile::cuda
