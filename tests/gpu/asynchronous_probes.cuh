// Barriers, TMA and the asynchronous products, each with as little else as it needs.
#pragma once

#include "imbrex/tile/cuda/hopper/pipeline.cuh"
#include "warp_probes.cuh"

namespace imbrex::tile::cuda::probes {

template <int Warpgroups = 1, int Oldest = hopper, int Newest = blackwell>
using OfWarpgroups = KernelLimits<Warpgroups * group_threads, Oldest, Newest>;

IMBREX_DEVICE Words<4>* aligned_chunk(unsigned number) {
  return reinterpret_cast<Words<4>*>(AlignedShared::tiles(number * chunk_bytes));
}

IMBREX_DEVICE void copy_source(const Memory& memory) {
  for (unsigned i = thread_number(); i < matrix_bytes / chunk_bytes; i += block_threads())
    write(aligned_chunk(i), read(memory.source + i));
  fence_proxy();
  sync_block();
}

IMBREX_DEVICE Barrier* new_barrier(unsigned arrivals) {
  if (thread_number() == 0) {
    init_barrier(AlignedShared::barriers(), arrivals);
    fence_proxy();
  }
  sync_block();
  return AlignedShared::barriers();
}

// Of a thread's share of 64 rows.
IMBREX_DEVICE Words<4> digest_of_rows(const Words<4>* chunks) {
  Words<4> words{};
  for (unsigned i = thread_number(); i < 64 * 8; i += block_threads()) {
    const Words<4> next = read(chunks + i);
    IMBREX_UNROLL
    for (int j = 0; j < 4; ++j) words.at[j] = words.at[j] * 8191 + next.at[j];
  }
  return words;
}

// Each phase ends with the last warp's arrival, and orders the writes before it.
struct BarrierPhases : OfWarpgroups<> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    Barrier* barrier = new_barrier(group_threads);
    wait_for_phase(barrier, 1);
    sync_block();
    Words<4> seen{};
    IMBREX_UNROLL
    for (unsigned phase = 0; phase < 4; ++phase) {
      write(&aligned_chunk(thread_number())->at[phase], thread_number() * 5 + phase);
      arrive(barrier);
      wait_for_phase(barrier, phase % 2);
      seen.at[phase] = read(&aligned_chunk(group_threads - 1 - thread_number())->at[phase]);
    }
    return seen;
  }
};

// The consumers count in turn, on named barriers, with the registers that the producer has given them.
struct Turns : WarpSpecialised {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    Words<4> seen{};
    std::uint32_t* count = aligned_chunk(thread_number() % group_threads)->at;
    if (thread_number() < group_threads) write(count, 0U);
    sync_block();
    take_roles<40>([] {},
                   [&](unsigned consumer) {
                     const PingPong turns(consumer);
                     IMBREX_UNROLL
                     for (std::uint32_t& word : seen.at) {
                       turns.take_turn();
                       write(count, word = read(count) + 1);
                       turns.pass_turn();
                     }
                     turns.finish(0);
                   });
    return seen;
  }
};

struct StoreMatrices : KernelLimits<warp_width, hopper, blackwell> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    store_matrices(shared_chunk(lane_number() * 5), read(memory.source + lane_number()));
    sync_block();
    return read(shared_chunk(lane_number()));
  }
};

// A box that reaches beyond the matrix. With two blocks, the first loads it for both, when both have said so.
template <unsigned Blocks>
struct LoadBox : OfWarpgroups<1, hopper, Blocks == 1 ? blackwell : hopper> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    Pipeline<1> pipeline(AlignedShared::barriers());
    if (thread_number() == 0) pipeline.init(Blocks);
    sync_cluster();
    if (warp_number() == 0) pipeline.release_in_cluster(1);
    if (warp_number() == 0 && block_number() == 0) wait_for_phase(pipeline.empty(), 0);
    if (thread_number() == 0) {
      arrive_expecting(pipeline.full(), 64 * panel_bytes);
      if (block_number() == 0)
        memory.source_boxes.load({AlignedShared::tiles(0), 64, 1}, {{8, 64}}, pipeline.full(), Blocks);
    }
    pipeline.wait_until_full();
    sync_cluster();
    return digest_of_rows(aligned_chunk(0));
  }
};

struct LoadBytes : OfWarpgroups<> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    Barrier* barrier = new_barrier(1);
    if (thread_number() == 0) {
      arrive_expecting(barrier, 64 * panel_bytes);
      load_bytes(aligned_chunk(0), memory.source + 8, 64 * panel_bytes, barrier);
    }
    wait_for_phase(barrier, 0);
    return digest_of_rows(aligned_chunk(0));
  }
};

// The host reads these in the target matrix.
template <bool Adds>
struct Store : OfWarpgroups<> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    copy_source(memory);
    if (thread_number() == 0) {
      for (int twice = 0; Adds && twice < 2; ++twice)
        add_floats(reinterpret_cast<float*>(memory.target), aligned_chunk(0), 4096);
      if (!Adds) memory.target_boxes.store({{8, 64}}, {AlignedShared::tiles(0), 64, 1});
      commit_stores();
      wait_for_stores<0>();
    }
    return {};
  }
};

// Calls start(sums, tile) for a tile that ordinary stores have filled.
template <unsigned Tiles, class Start>
IMBREX_DEVICE Words<4> product_of_source(const Memory& memory, Start start) {
  copy_source(memory);
  Accumulator sums[Tiles] = {};
  pin_all(sums);
  fence_products();
  start(sums, BoxTile{AlignedShared::tiles(0), 64, 2});
  commit_products();
  wait_for_products<0>();
  pin_all(sums);
  return digest(sums, Tiles);
}

template <bool TransposedA, bool TransposedB>
struct GroupProduct : OfWarpgroups<1, hopper, hopper> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    return product_of_source<16>(memory, [](auto& sums, BoxTile tile) IMBREX_INLINED {
      wgmma<TransposedA, TransposedB>(BFloat16{}, sums, describe<hopper>(tile, !TransposedA, 0, 16),
                                      describe<hopper>(tile, !TransposedB, 0, 32), false);
    });
  }
};

struct GroupProductFromRegisters : OfWarpgroups<1, hopper, hopper> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    Words<4> a[] = {fragment<BFloat16, 4>(0)};
    pin_all(a);
    return product_of_source<16>(memory, [&](auto& sums, BoxTile tile) IMBREX_INLINED {
      wgmma(BFloat16{}, sums, a[0], describe<hopper>(tile, false, 0, 16));
    });
  }
};

struct TensorMemoryProduct : OfWarpgroups<1, blackwell, blackwell> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    copy_source(memory);
    std::uint32_t* address = aligned_chunk(matrix_bytes / chunk_bytes)->at;
    if (warp_number() == 0) take_tensor_memory(address, 32);
    fence_before_sync();
    Barrier* barrier = new_barrier(1);
    fence_after_sync();
    const std::uint32_t sums = read(address);
    if (thread_number() == 0) {
      const BoxTile tile{AlignedShared::tiles(0), matrix_rows, 1};
      tcgen05_mma(sums, describe<blackwell>(tile, true, 0, 16), describe<blackwell>(tile, true, 0, 32),
                  kind_of_product(Format::bfloat16, matrix_rows, 32, {true, true}), false);
      arrive_after_products(barrier);
    }
    wait_for_phase(barrier, 0);
    fence_after_sync();
    const Words<8> words = read_tensor_memory(sums + (warp_number() * warp_width << 16));
    fence_before_sync();
    sync_block();
    if (warp_number() == 0) release_tensor_memory(sums, 32);
    Accumulator both[2];
    IMBREX_UNROLL
    for (int i = 0; i < 8; ++i) both[i / 4].at[i % 4] = from_bits(words.at[i]);
    return digest(both, 2);
  }
};

}  // namespace imbrex::tile::cuda::probes
