// Hopper's GEMM. The first warpgroup feeds the ring, and gives its registers to the other two, which take 64 rows each.
#pragma once

#include "imbrex/tile/cuda/hopper/feed.cuh"
#include "imbrex/tile/cuda/hopper/finish.cuh"

namespace imbrex::tile::cuda {

// `Product` has a `Source`, which is a Feed, and adds up one tile.
template <class Product, class Epilogue>
struct HopperGemmKernel : KernelLimits<3 * group_threads, hopper, hopper> {
  using Source = typename Product::Source;
  using Finish = GroupFinish<Epilogue>;
  static constexpr unsigned consumers = 2;

  Source feed;
  Finish finish;
  Product product;

  Grid grid(const Context& context) const {
    return {feed.blocks(context), most_threads, AlignedShared::overhead + Source::bytes + consumers * Finish::bytes};
  }

  IMBREX_DEVICE void operator()() const {
    typename Source::Stream ring(AlignedShared::barriers());
    if (thread_number() == 0) ring.init(consumers * group_warps);
    sync_block();
    if (warp_number() < group_warps) {
      lower_registers<40>();
      if (warp_number() == 0) feed.produce(ring);
      return;
    }
    raise_registers<232>();
    const unsigned consumer = warp_number() / group_warps - 1, first_row = consumer * Finish::side;
    feed.for_each_tile([&](Place corner, unsigned steps) IMBREX_INLINED {
      Sums sums[Source::columns / 8];
      product(sums, ring, feed.are_along(), corner, first_row, steps);
      corner.row += first_row;
      finish(sums, corner, AlignedShared::tiles(Source::bytes + consumer * Finish::bytes));
    });
    Finish::drain();
  }
};

// Types and layouts are chosen around the main loop, so that they share one copy of the epilogues.
struct HalfProduct {
  using Source = Feed<256, 4>;
  using Tile = Sums[Source::columns / 8];
  Format format;

  IMBREX_DEVICE void operator()(Tile& sums, Source::Stream& ring, Pair<bool> are_along, Place /*corner*/,
                                unsigned first_row, unsigned steps) const {
    format == Format::bfloat16 ? with_layout<BFloat16>(sums, ring, are_along, first_row, steps)
                               : with_layout<Float16>(sums, ring, are_along, first_row, steps);
  }

  template <class T>
  IMBREX_DEVICE static void with_layout(Tile& sums, Source::Stream& ring, Pair<bool> are_along, unsigned first_row,
                                        unsigned steps) {
    if (are_along.first && are_along.second) return multiply<T, true, true>(sums, ring, first_row, steps);
    if (are_along.first) return multiply<T, true, false>(sums, ring, first_row, steps);
    if (are_along.second) return multiply<T, false, true>(sums, ring, first_row, steps);
    multiply<T, false, false>(sums, ring, first_row, steps);
  }

  // One stage's products are always under way while the stage before is released.
  template <class T, bool AIsAlong, bool BIsAlong>
  IMBREX_DEVICE static void multiply(Tile& sums, Source::Stream& ring, unsigned first_row, unsigned steps) {
    IMBREX_UNROLL
    for (Sums& some : sums) some = {};
    pin_all(sums);
    Source::Stream spent = ring;
    IMBREX_NO_UNROLL
    for (unsigned step = 0; step < steps; ++step) {
      ring.wait_until_full();
      const auto [a, b] = Source::tiles(ring.stage(), {AIsAlong, BIsAlong});
      fence_products();
      IMBREX_UNROLL
      for (unsigned k = 0; k < Source::stage_depth; k += 16) {
        wgmma<!AIsAlong, !BIsAlong>(T{}, sums, describe<hopper>(a, AIsAlong, first_row, k),
                                    describe<hopper>(b, BIsAlong, 0, k), true);
      }
      commit_products();
      wait_for_products<1>();
      if (step > 0) spent.release();
      spent = ring;
      ring.advance();
    }
    wait_for_products<0>();
    pin_all(sums);
    spent.release();
  }
};

}  // namespace imbrex::tile::cuda
