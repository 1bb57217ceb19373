// Copies an operand into FP8, along K, with a scale for each 128 of K.
#pragma once

#include "imbrex/tile/cuda/row_walk.cuh"

namespace imbrex::tile::cuda {

constexpr unsigned scale_side = 128;

// A block takes a square, through shared memory so that it reads whole lines whichever way the operand lies.
struct QuantiseKernel : KernelLimits<256, hopper, hopper> {
  static constexpr unsigned warps = most_threads / warp_width, stride = scale_side + 4;

  AnyMatrix from;  // lanes by K
  Index lanes, size_k;
  NumberFormat format;
  bool shares_scale;  // among a square's lanes; or else each has its own
  std::uint32_t* codes;
  float* scales;  // by the block of K, and then by lane

  IMBREX_KERNEL Index blocks_deep() const { return ceil_div(size_k, scale_side); }
  IMBREX_KERNEL Index padded_lanes() const { return round_up(lanes, scale_side); }
  Grid grid() const {
    return {padded_lanes() / scale_side * blocks_deep(), most_threads, (scale_side * stride + warps) * sizeof(float)};
  }

  IMBREX_DEVICE void operator()() const {
    const Index block = block_number() % blocks_deep(), first_lane = block_number() / blocks_deep() * scale_side;
    const float of_square = fetch_square(first_lane, block * scale_side);
    IMBREX_NO_UNROLL
    for (unsigned row = warp_number(); row < scale_side; row += warps) {
      const auto x = read_floats<4>(at(row, 4 * lane_number()));
      const auto size = abs(x);
      const float own = tile::max(tile::max(size.at[0], size.at[1]), tile::max(size.at[2], size.at[3]));
      const float largest = shares_scale ? of_square : fold_lanes<warp_width>(MaxFold{}, own);
      const float scale = tile::max(largest, 1e-30F) / (format == NumberFormat::e4m3 ? E4M3::largest : E5M2::largest);
      const auto scaled = x / scale;
      const Index lane = first_lane + row;
      write(codes + (lane * blocks_deep() + block) * warp_width + lane_number(),
            encode({scaled.at[0], scaled.at[1]}) | encode({scaled.at[2], scaled.at[3]}) << 16);
      if (lane_number() == 0) write(scales + block * padded_lanes() + lane, scale);
    }
  }

  IMBREX_DEVICE static float* at(unsigned row, unsigned column) {
    return reinterpret_cast<float*>(shared_memory()) + (row * stride + column);
  }

  IMBREX_DEVICE std::uint32_t encode(Pair<float> pair) const {
    return format == NumberFormat::e4m3 ? narrow(E4M3{}, pair) : narrow(E5M2{}, pair);
  }

  // Returns its largest size.
  IMBREX_DEVICE float fetch_square(Index first_lane, Index first_k) const {
    float largest = 0;
    for (unsigned i = thread_number(); i < scale_side * scale_side; i += most_threads) {
      const unsigned row = from.row_stride == 1 ? i % scale_side : i / scale_side;
      const unsigned column = from.row_stride == 1 ? i / scale_side : i % scale_side;
      const Index lane = first_lane + row, k = first_k + column;
      const bool is_inside = lane < lanes && k < size_k;
      const float x = is_inside ? read_element(from.from(lane, k).data, from.format, 0) : 0.F;
      write(at(row, column), x);
      largest = tile::max(tile::abs(x), largest);
    }
    largest = fold_lanes<warp_width>(MaxFold{}, largest);
    if (lane_number() == 0) write(at(scale_side, warp_number()), largest);
    sync_block();
    return fold_lanes<warps>(MaxFold{}, read(at(scale_side, lane_number() % warps)));
  }
};

}  // namespace imbrex::tile::cuda
