// Products in FP8. Each row of A has a scale for each 128 of the depth, and B has one for each square of 128.
#pragma once

#include <stdexcept>

#include "imbrex/tile/cuda/hopper/gemm_kernel.cuh"
#include "imbrex/tile/cuda/hopper/quantise.cuh"

namespace imbrex::tile::cuda {

// The feed takes two bytes for one 16-bit element, so a stage is one block of the depth.
struct Fp8Product {
  using Source = Feed<scale_side, 6>;
  using Tile = Sums[Source::columns / 8];

  Pair<NumberFormat> formats;
  Pair<Matrix<const float>> scales;  // by the block of the depth, and then by lane

  IMBREX_DEVICE void operator()(Tile& sums, Source::Stream& ring, Pair<bool> /*are_along*/, Place corner,
                                unsigned first_row, unsigned steps) const {
    if (formats.first == NumberFormat::e5m2) return multiply<E5M2, E4M3>(sums, ring, corner, first_row, steps);
    if (formats.second == NumberFormat::e5m2) return multiply<E4M3, E5M2>(sums, ring, corner, first_row, steps);
    multiply<E4M3, E4M3>(sums, ring, corner, first_row, steps);
  }

  // These Tensor Cores keep only about 14 bits of a sum of FP8 products, so each block's is moved to a true float.
  template <class A, class B>
  IMBREX_DEVICE void multiply(Tile& sums, Source::Stream& ring, Place corner, unsigned first_row,
                              unsigned steps) const {
    const Index lane = corner.row + (first_row + warp_number() % group_warps * 16 + row_of_sum(0));
    Tile part = {};
    IMBREX_UNROLL
    for (Sums& some : sums) some = {};
    IMBREX_NO_UNROLL
    for (unsigned step = 0; step < steps; ++step, ring.advance()) {
      const float of_b = read(scales.second.at(step, corner.column));
      const float factors[] = {read(scales.first.at(step, lane)) * of_b, read(scales.first.at(step, lane + 8)) * of_b};
      ring.wait_until_full();
      const auto [a, b] = Source::tiles(ring.stage(), {true, true});
      pin_all(part);
      fence_products();
      IMBREX_UNROLL
      for (unsigned k = 0; k < Source::stage_depth; k += 16)
        wgmma(A{}, B{}, part, describe<hopper>(a, true, first_row, k), describe<hopper>(b, true, 0, k), k > 0);
      commit_products();
      wait_for_products<0>();
      pin_all(part);
      ring.release();
      IMBREX_UNROLL
      for (unsigned i = 0; i < Source::columns / 2; ++i)
        sums[i / 4].at[i % 4] = tile::fma(part[i / 4].at[i % 4], factors[i % 4 / 2], sums[i / 4].at[i % 4]);
    }
  }
};

inline bool has_fp8(const Context& context) { return specific_architecture(context) == hopper; }

// For one product, with some depth.
template <class Epilogue>
void multiply_in_fp8(const Context& context, const GemmWork& work, const Epilogue& epilogue) {
  const Shape& shape = work.result.shape;
  const Index depth = round_up(work.depth, scale_side);
  Temporaries temporaries(context);
  const auto quantised = [&](AnyMatrix from, Index lanes, NumberFormat format, bool shares_scale,
                             Matrix<const float>& scales) {
    const Index padded = round_up(lanes, scale_side);
    const QuantiseKernel kernel{{},
                                from,
                                lanes,
                                work.depth,
                                format,
                                shares_scale,
                                temporaries.take<std::uint32_t>(padded * depth / 4),
                                temporaries.take<float>(padded * depth / scale_side)};
    launch(context, kernel.grid(), kernel);
    scales = {kernel.scales, padded, 1};
    return View{kernel.codes, {0, 0, 0, 0, 0, 0, depth / 2, 1}, Format::float16};
  };
  Fp8Product product{work.formats, {}};
  const Factors pairs{
      quantised(work.a.any_matrix(shape, 0), shape.rows(), work.formats.first, false, product.scales.first),
      quantised(work.b.any_matrix(shape, 0).transposed(), shape.columns(), work.formats.second, true,
                product.scales.second),
      depth / 2};
  const auto feed = Fp8Product::Source::of(pairs, {true, true}, shape);
  if (!feed) throw std::runtime_error("this product is too large for FP8");
  const HopperGemmKernel<Fp8Product, Epilogue> kernel{{}, *feed, GroupFinish<Epilogue>(epilogue), product};
  launch(context, kernel.grid(context), kernel);
}

}  // namespace imbrex::tile::cuda
