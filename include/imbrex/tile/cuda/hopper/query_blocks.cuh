// What Hopper's backward attention keeps in floats for each step's worth of queries, and the kernels on either side of
// it.
#pragma once

#include "imbrex/tile/cuda/hopper/attention_common.cuh"
#include "imbrex/tile/cuda/map.cuh"

namespace imbrex::tile::cuda {

// The queries' gradient of a step is two squares of 64, one from each consumer. It lies in the accumulators' order:
// by warp, by tile of 8 columns, and by lane.
template <unsigned Size>
struct QueryBlocks {
  static constexpr unsigned rows = consumers * 64 * 64 / Size, warp_floats = 16 * 64;
  static constexpr unsigned shift = 0, inverse_sum = rows, out_dot_dout = 2 * rows, constant_floats = 3 * rows;

  unsigned per_head;
  float *constants, *gradients;

  IMBREX_DEVICE float* constants_of(Index block) const { return constants + block * constant_floats; }
  IMBREX_DEVICE float* gradient_of(Index block, unsigned warp) const {
    return gradients + (block * consumer_warps + warp) * warp_floats;
  }

  // Where a consumer's square starts.
  IMBREX_DEVICE static unsigned first_row(unsigned consumer) { return Size == 64 ? 64 * consumer : 0; }
  IMBREX_DEVICE static unsigned first_column(unsigned consumer) { return Size == 64 ? 0 : 64 * consumer; }
};

// Works out each query's constants, and clears its gradient. A query beyond the end gets no weight.
template <unsigned Size, class Body>
struct QueryConstantsKernel : KernelLimits<consumer_threads, hopper, hopper> {
  using Blocks = QueryBlocks<Size>;
  static constexpr unsigned strips = Size / strip_width;

  Blocks blocks;
  AttentionBackwardWork work;

  IMBREX_DEVICE void operator()() const {
    const auto block = static_cast<unsigned>(block_number());
    const Place start{block / blocks.per_head, 0, Index{thread_number() % strips} * strip_width};
    const AnyMatrix out = entered(work.scores, work.out, start), dout = entered(work.scores, work.dout, start);
    const auto statistics = entered(work.scores, work.statistics, {start.entry, 0, 0}).template as<const float>();
    IMBREX_NO_UNROLL
    for (unsigned row = thread_number() / strips; row < Blocks::rows; row += most_threads / strips) {
      const Index query = Index{block % blocks.per_head} * Blocks::rows + row;
      const bool is_inside = query < work.scores.rows();
      const StripCursor cursor{strip_width};
      const Strip products = is_inside ? cursor.load(out.from(query, 0)) * cursor.load(dout.from(query, 0)) : 0.F;
      float dot = 0;
      IMBREX_UNROLL
      for (const float product : products.at) dot += product;
      dot = fold_lanes<strips>(SumFold{}, dot);
      if (start.column > 0) continue;
      float* constants = blocks.constants_of(block) + row;
      write(constants + Blocks::shift, is_inside ? Body::finite_shift(read(statistics.at(0, query))) : 0.F);
      write(constants + Blocks::inverse_sum, is_inside ? Body::inverse_sum(read(statistics.at(1, query))) : 0.F);
      write(constants + Blocks::out_dot_dout, dot);
    }
    auto* chunks = reinterpret_cast<Words<4>*>(blocks.gradient_of(block, warp_number()));
    IMBREX_UNROLL
    for (unsigned j = 0; j < 8; ++j) write(chunks + (j * warp_width + lane_number()), Words<4>{});
  }
};

// Scales the finished gradient, and stores it in its own type and order.
template <class T, unsigned Size>
struct StoreQueryGradientKernel : KernelLimits<consumer_threads, hopper, hopper> {
  using Blocks = QueryBlocks<Size>;
  static constexpr int shared_bytes = AlignedShared::overhead + consumer_warps * StoreBuffer::bytes;

  TileStore dquery;
  Blocks blocks;
  float scale;

  IMBREX_DEVICE void operator()() const {
    const auto block = static_cast<unsigned>(block_number());
    const float* floats = blocks.gradient_of(block, warp_number()) + Index{4} * lane_number();
    Accumulator sums[8];
    IMBREX_UNROLL
    for (Index j = 0; j < 8; ++j) {
      const auto x = read_floats<4>(floats + j * 4 * warp_width) * scale;
      sums[j] = {{x.at[0], x.at[1], x.at[2], x.at[3]}};
    }
    const unsigned consumer = warp_number() / group_warps;
    const unsigned row = block % blocks.per_head * Blocks::rows + Blocks::first_row(consumer) + row_in_group();
    StoreBuffer buffer(AlignedShared::tiles(warp_number() * StoreBuffer::bytes));
    dquery.store_half_or_float<T>(sums, {block / blocks.per_head, row, Blocks::first_column(consumer)}, buffer);
    buffer.whole();
  }
};

}  // namespace imbrex::tile::cuda
