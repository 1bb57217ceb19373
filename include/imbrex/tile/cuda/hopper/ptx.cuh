// Hopper's barriers, clusters, TMA, register hand-over and FP8 conversions. Blackwell has these too.
#pragma once

#include "imbrex/tile/cuda/ptx.cuh"

namespace imbrex::tile::cuda {

IMBREX_DEVICE void sync_warp() { __syncwarp(); }

// Synchronises `threads` threads that name the same barrier. Number 0 is the block's.
IMBREX_DEVICE void sync_some(unsigned number, unsigned threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(number), "r"(threads) : "memory");
}

// Counts towards such a barrier, without waiting.
IMBREX_DEVICE void arrive_among_some(unsigned number, unsigned threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(number), "r"(threads) : "memory");
}

// Synchronises all the cluster's threads. After it, they may use each other's new barriers.
IMBREX_DEVICE void sync_cluster() {
  asm volatile("fence.mbarrier_init.release.cluster;\nbarrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

IMBREX_DEVICE void init_barrier(Barrier* barrier, unsigned arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" : : "r"(shared_address(barrier)), "r"(arrivals) : "memory");
}

IMBREX_DEVICE void arrive(Barrier* barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" : : "r"(shared_address(barrier)) : "memory");
}

// Arrives at the barrier that the cluster's block of this rank has in the same place.
IMBREX_DEVICE void arrive_in_block(Barrier* barrier, unsigned rank) {
  asm volatile(
      "{\n.reg .b32 remote;\nmapa.shared::cluster.u32 remote, %0, %1;\n"
      "mbarrier.arrive.shared::cluster.b64 _, [remote];\n}"
      :
      : "r"(shared_address(barrier)), "r"(rank)
      : "memory");
}

// The phase will also wait for so many bytes of loads.
IMBREX_DEVICE void arrive_expecting(Barrier* barrier, unsigned bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :
               : "r"(shared_address(barrier)), "r"(bytes)
               : "memory");
}

// A whole warp waits until the phase of this parity is over. A new barrier counts as having finished an odd one.
IMBREX_DEVICE void wait_for_phase(Barrier* barrier, unsigned parity) {
  asm volatile(
      "{\n.reg .pred done;\nagain:\nmbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n@!done bra again;\n}"
      :
      : "r"(shared_address(barrier)), "r"(parity)
      : "memory");
}

// Lets asynchronous instructions see what this thread has written to shared memory.
IMBREX_DEVICE void fence_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// What lies outside the tensor becomes zero, and counts towards the bytes.
IMBREX_DEVICE void load_box(void* shared, const TensorMap& map, Coordinates from, Barrier* barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];"
      :
      : "r"(shared_address(shared)), "l"(&map), "r"(shared_address(barrier)), "r"(from.at[0]), "r"(from.at[1]),
        "r"(from.at[2]), "r"(from.at[3]), "r"(from.at[4])
      : "memory");
}

// Loads a box to the same place and barrier in each of the cluster's blocks whose bit is set.
IMBREX_DEVICE void multicast_box(void* shared, const TensorMap& map, Coordinates from, Barrier* barrier,
                                 std::uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;"
      :
      : "r"(shared_address(shared)), "l"(&map), "r"(shared_address(barrier)), "r"(from.at[0]), "r"(from.at[1]),
        "r"(from.at[2]), "r"(from.at[3]), "r"(from.at[4]), "h"(blocks)
      : "memory");
}

IMBREX_DEVICE void load_bytes(void* shared, const void* global, unsigned bytes, Barrier* barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes),
                 "r"(shared_address(barrier))
               : "memory");
}

// Adds each float atomically. It counts as a store.
IMBREX_DEVICE void add_floats(float* global, const void* shared, unsigned bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;"
               :
               : "l"(__cvta_generic_to_global(global)), "r"(shared_address(shared)), "r"(bytes)
               : "memory");
}

IMBREX_DEVICE void store_box(const TensorMap& map, Coordinates to, const void* shared) {
  asm volatile("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [%0, {%2, %3, %4, %5, %6}], [%1];"
               :
               : "l"(&map), "r"(shared_address(shared)), "r"(to.at[0]), "r"(to.at[1]), "r"(to.at[2]), "r"(to.at[3]),
                 "r"(to.at[4])
               : "memory");
}

IMBREX_DEVICE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until only this thread's newest `Pending` groups may still be reading shared memory.
template <int Pending>
IMBREX_DEVICE void wait_for_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" : : "n"(Pending) : "memory");
}

// The reverse of `load_matrices`.
IMBREX_DEVICE void store_matrices(void* row, Words<4> from) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :
               : "r"(shared_address(row)), "r"(from.at[0]), "r"(from.at[1]), "r"(from.at[2]), "r"(from.at[3])
               : "memory");
}

// A whole warpgroup calls these. Raising waits until another has lowered.
template <int Count>
IMBREX_DEVICE void lower_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(Count));
}

template <int Count>
IMBREX_DEVICE void raise_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(Count));
}

// Two numbers in the low half of a word, the first at the bottom. What is too large becomes the largest.
#define IMBREX_NARROW(Type, type)                                                                        \
  IMBREX_DEVICE std::uint32_t narrow(Type /*type*/, Pair<float> pair) {                                  \
    std::uint16_t both = 0;                                                                              \
    asm("cvt.rn.satfinite." type "x2.f32 %0, %1, %2;" : "=h"(both) : "f"(pair.second), "f"(pair.first)); \
    return both;                                                                                         \
  }
IMBREX_NARROW(E4M3, "e4m3")
IMBREX_NARROW(E5M2, "e5m2")
#undef IMBREX_NARROW

}  // namespace imbrex::tile::cuda
