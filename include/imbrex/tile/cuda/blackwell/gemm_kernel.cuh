// Blackwell's GEMM. One warp fills the pipeline, one thread starts all the products, and four warps finish the tiles.
// Tensor memory holds two tiles of sums, so one is finished while the next is multiplied.
#pragma once

#include "imbrex/tile/cuda/epilogue.cuh"
#include "imbrex/tile/cuda/hopper/producer.cuh"

namespace imbrex::tile::cuda {

template <class Epilogue>
struct BlackwellGemmKernel : KernelLimits<2 * warp_width + group_threads, blackwell, blackwell> {
  using Producer = GemmProducer<wide_tile>;
  using Results = Pipeline<2>;
  static constexpr unsigned loader = 0, multiplier = 1, tensor_columns = 2 * Producer::columns;

  Producer producer;
  Epilogue epilogue;
  Format format;

  Grid grid() const { return {producer.plan().blocks(), most_threads, AlignedShared::overhead + Producer::bytes}; }

  IMBREX_DEVICE void operator()() const {
    Barrier* barriers = AlignedShared::barriers();
    const Producer::Stages pipeline(barriers);
    const Results results(barriers + Producer::Stages::barriers);
    auto* address = reinterpret_cast<std::uint32_t*>(AlignedShared::tiles(0) - panel_bytes);
    if (thread_number() == 0) {
      pipeline.init(1);
      results.init(group_warps);
    }
    if (warp_number() == multiplier) take_tensor_memory(address, tensor_columns);
    meet();
    const std::uint32_t sums = read(address);
    if (warp_number() == loader) {
      producer.run(pipeline);
    } else if (warp_number() == multiplier) {
      multiply(pipeline, results, sums);
    } else {
      finish(results, sums);
    }
    meet();
    if (warp_number() == multiplier) release_tensor_memory(sums, tensor_columns);
  }

  IMBREX_DEVICE static void meet() {
    fence_before_sync();
    sync_block();
    fence_after_sync();
  }

  IMBREX_DEVICE void multiply(Producer::Stages pipeline, Results results, std::uint32_t sums) const {
    const Pair<bool> along = producer.are_along();
    const std::uint32_t kind = kind_of_product(format, tile_rows, Producer::columns, along);
    producer.plan().for_each_tile([&](Place /*corner*/, unsigned /*first_step*/, unsigned steps) {
      results.wait_until_empty();
      IMBREX_NO_UNROLL
      for (unsigned step = 0; step < steps; ++step, pipeline.advance()) {
        pipeline.wait_until_full();
        fence_after_sync();
        const auto [a, b] = Producer::tiles(pipeline.stage(), along);
        if (lane_number() == 0) {
          IMBREX_UNROLL
          for (unsigned k = 0; k < stage_k; k += 16) {
            tcgen05_mma(sums + results.stage() * Producer::columns, describe<blackwell>(a, along.first, 0, k),
                        describe<blackwell>(b, along.second, 0, k), kind, step + k > 0);
          }
          arrive_after_products(pipeline.empty());
          if (step + 1 == steps) arrive_after_products(results.full());
        }
        sync_warp();
      }
      results.advance();
    });
  }

  // A lane of tensor memory is a row, so what a thread reads is a strip.
  IMBREX_DEVICE void finish(Results results, std::uint32_t sums) const {
    const unsigned first_row = warp_number() % group_warps * warp_width;
    producer.plan().for_each_tile([&](Place corner, unsigned /*first_step*/, unsigned /*steps*/) {
      results.wait_until_full();
      fence_after_sync();
      const std::uint32_t start = sums + (first_row << 16) + results.stage() * Producer::columns;
      IMBREX_NO_UNROLL
      for (unsigned j = 0; j < Producer::columns && corner.column + j < epilogue.shape().columns(); j += strip_width) {
        const Words<strip_width> words = read_tensor_memory(start + j);
        const Place place{corner.entry, corner.row + (first_row + lane_number()), corner.column + j};
        if (epilogue.holds(place))
          epilogue(place, make_lanes<strip_width>([&](int i) { return from_bits(words.at[i]); }));
        sync_warp();
      }
      fence_before_sync();
      results.release();
      results.advance();
    });
  }
};

}  // namespace imbrex::tile::cuda
