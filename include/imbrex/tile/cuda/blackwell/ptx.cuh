// `tcgen05`: products whose sums lie in tensor memory, which has 128 lanes by 512 columns of words.
// An address there has the lane in its upper half and the column in its lower.
#pragma once

#include "imbrex/tile/cuda/ptx.cuh"

namespace imbrex::tile::cuda {

// One warp takes and releases it. The address arrives in shared memory.
IMBREX_DEVICE void take_tensor_memory(std::uint32_t* address, unsigned columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
               :
               : "r"(shared_address(address)), "r"(columns)
               : "memory");
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;");
}

IMBREX_DEVICE void release_tensor_memory(std::uint32_t address, unsigned columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" : : "r"(address), "r"(columns) : "memory");
}

// One thread calls this. `kind` is an instruction descriptor, and the operands are descriptors of shared memory.
IMBREX_DEVICE void tcgen05_mma(std::uint32_t sums, std::uint64_t a, std::uint64_t b, std::uint32_t kind, bool adds) {
  asm volatile(
      "{\n.reg .pred adds;\nsetp.ne.b32 adds, %4, 0;\ntcgen05.mma.cta_group::1.kind::f16 [%0], %1, %2, %3, adds;\n}"
      :
      : "r"(sums), "l"(a), "l"(b), "r"(kind), "r"(int{adds})
      : "memory");
}

// Arrives when all of this thread's products so far are done.
IMBREX_DEVICE void arrive_after_products(Barrier* barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
               :
               : "r"(shared_address(barrier))
               : "memory");
}

// Each thread of a warp gets eight columns of one lane, and waits for them. Warp w reaches the lanes from 32 (w % 4).
IMBREX_DEVICE Words<8> read_tensor_memory(std::uint32_t address) {
  Words<8> to;
  asm volatile(
      "tcgen05.ld.sync.aligned.32x32b.x8.b32 {%0, %1, %2, %3, %4, %5, %6, %7}, [%8];\n"
      "tcgen05.wait::ld.sync.aligned;"
      : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3]), "=r"(to.at[4]), "=r"(to.at[5]), "=r"(to.at[6]),
        "=r"(to.at[7])
      : "r"(address)
      : "memory");
  return to;
}

// Barriers order these instructions only between two such fences.
IMBREX_DEVICE void fence_before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
IMBREX_DEVICE void fence_after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

}  // namespace imbrex::tile::cuda
