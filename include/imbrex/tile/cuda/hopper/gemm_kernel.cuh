// Hopper's GEMM. The consumers either share each tile, with one slab of 64 rows each, or take whole tiles in turn. Then
// one's epilogue runs while the other multiplies.
#pragma once

#include "imbrex/tile/cuda/hopper/epilogue.cuh"
#include "imbrex/tile/cuda/hopper/producer.cuh"

namespace imbrex::tile::cuda {

// What a consumer adds up.
struct TileTask {
  Place corner;
  unsigned first_row, steps, cluster_blocks;
};

// `Product` has a `Producer` and a number of `slabs`, and adds up one tile.
template <class Product, class Epilogue>
struct HopperGemmKernel : WarpSpecialised {
  using Producer = typename Product::Producer;
  using Stages = typename Producer::Stages;
  static constexpr bool takes_turns = Product::slabs > 1;

  Producer producer;
  WarpEpilogue<Epilogue> epilogue;
  Product product;

  Grid grid() const {
    return {producer.plan().blocks(), most_threads,
            AlignedShared::overhead + Producer::bytes + consumer_warps * StoreBuffer::bytes,
            static_cast<int>(producer.plan().cluster_blocks())};
  }

  IMBREX_DEVICE void operator()() const {
    const Stages pipeline(AlignedShared::barriers());
    if (thread_number() == 0) pipeline.init(producer.plan().cluster_blocks() * consumer_warps / Product::slabs);
    sync_cluster();
    take_roles<40>([&] { producer.run(pipeline); },
                   [&](unsigned consumer) IMBREX_INLINED { consume(pipeline, consumer); });
  }

  IMBREX_DEVICE void consume(Stages pipeline, unsigned consumer) const {
    StoreBuffer buffer(AlignedShared::tiles(Producer::bytes + (warp_number() - group_warps) * StoreBuffer::bytes));
    const PingPong turns(consumer);
    const unsigned first_row = takes_turns ? 0 : consumer * slab_rows;
    unsigned next = 0;
    producer.plan().for_each_tile([&](Place corner, unsigned /*first_step*/, unsigned steps) IMBREX_INLINED {
      next ^= takes_turns ? 1 : 0;
      if (takes_turns && next == consumer) return pipeline.skip(steps);
      const auto bias = epilogue.template load_bias<Producer::columns>(corner.column);
      Accumulator sums[Product::slabs][Producer::columns / 8];
      if (takes_turns) turns.take_turn();
      product(sums, pipeline, producer.are_along(), {corner, first_row, steps, producer.plan().cluster_blocks()}, [&] {
        if (takes_turns) turns.pass_turn();
      });
      corner.row += first_row + row_in_group();
      epilogue(sums, bias, corner, buffer);
    });
    turns.finish(next);
    buffer.whole();
  }
};

// Types and layouts are chosen around the main loop, so that they share one copy of the epilogues.
template <unsigned Columns>
struct HalfProduct {
  using Producer = GemmProducer<Columns>;
  using Stages = typename Producer::Stages;
  static constexpr unsigned slabs = wide_tile / Columns;
  using Tile = Accumulator[slabs][Columns / 8];
  Format format;

  // Calls started() once the last products are under way.
  template <class Started>
  IMBREX_DEVICE void operator()(Tile& sums, Stages& pipeline, Pair<bool> are_along, TileTask task,
                                Started started) const {
    format == Format::bfloat16 ? with_layout<BFloat16>(sums, pipeline, are_along, task, started)
                               : with_layout<Float16>(sums, pipeline, are_along, task, started);
  }

  template <class T, class Started>
  IMBREX_DEVICE static void with_layout(Tile& sums, Stages& pipeline, Pair<bool> are_along, TileTask task,
                                        Started started) {
    if (are_along.first && are_along.second) return multiply<T, true, true>(sums, pipeline, task, started);
    if (are_along.first) return multiply<T, true, false>(sums, pipeline, task, started);
    if (are_along.second) return multiply<T, false, true>(sums, pipeline, task, started);
    multiply<T, false, false>(sums, pipeline, task, started);
  }

  // One stage's products are always under way while the stage before is released.
  template <class T, bool AIsAlong, bool BIsAlong, class Started>
  IMBREX_DEVICE static void multiply(Tile& sums, Stages& pipeline, TileTask task, Started started) {
    IMBREX_UNROLL
    for (auto& slab : sums) {
      IMBREX_UNROLL
      for (Accumulator& some : slab) some = {};
      pin_all(slab);
    }
    Stages spent = pipeline;
    IMBREX_NO_UNROLL
    for (unsigned step = 0; step < task.steps; ++step) {
      pipeline.wait_until_full();
      const auto [a, b] = Producer::tiles(pipeline.stage(), {AIsAlong, BIsAlong});
      fence_products();
      IMBREX_UNROLL
      for (unsigned k = 0; k < stage_k; k += 16) {
        IMBREX_UNROLL
        for (unsigned slab = 0; slab < slabs; ++slab) {
          wgmma<!AIsAlong, !BIsAlong>(T{}, sums[slab],
                                      describe<hopper>(a, AIsAlong, task.first_row + slab * slab_rows, k),
                                      describe<hopper>(b, BIsAlong, 0, k), true);
        }
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) spent.release_in_cluster(task.cluster_blocks);
      spent = pipeline;
      pipeline.advance();
    }
    started();
    wait_for_products<0>();
    IMBREX_UNROLL
    for (auto& slab : sums) pin_all(slab);
    spent.release_in_cluster(task.cluster_blocks);
  }
};

}  // namespace imbrex::tile::cuda
