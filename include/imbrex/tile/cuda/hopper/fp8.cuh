// Products in FP8. Each row of A has a scale for each 128 of K, and B has one for each square of 128.
#pragma once

#include <stdexcept>

#include "imbrex/tile/cuda/hopper/gemm_kernel.cuh"
#include "imbrex/tile/cuda/hopper/quantise.cuh"

namespace imbrex::tile::cuda {

// The producer takes two bytes for one 16-bit element, so a stage is one block of K.
struct Fp8Product {
  using Producer = GemmProducer<scale_side>;
  static constexpr unsigned slabs = 1;
  using Tile = Accumulator[scale_side / 8];

  Pair<NumberFormat> formats;
  Pair<Matrix<const float>> scales;  // by the block of K, and then by lane

  template <class Started>
  IMBREX_DEVICE void operator()(Tile (&sums)[slabs], Producer::Stages& pipeline, Pair<bool> /*are_along*/,
                                TileTask task, Started /*started*/) const {
    if (formats.first == NumberFormat::e5m2) return multiply<E5M2, E4M3>(sums[0], pipeline, task);
    if (formats.second == NumberFormat::e5m2) return multiply<E4M3, E5M2>(sums[0], pipeline, task);
    multiply<E4M3, E4M3>(sums[0], pipeline, task);
  }

  // These Tensor Cores keep only about 14 bits of a sum of FP8 products, so each block's is moved to a true float.
  template <class A, class B>
  IMBREX_DEVICE void multiply(Tile& sums, Producer::Stages& pipeline, TileTask task) const {
    const auto [corner, first_row, steps, cluster_blocks] = task;
    const Index lane = corner.row + (first_row + row_in_group() + row_of_sum(0));
    Tile part = {};
    IMBREX_UNROLL
    for (Accumulator& some : sums) some = {};
    IMBREX_NO_UNROLL
    for (unsigned step = 0; step < steps; ++step, pipeline.advance()) {
      const float of_b = read(scales.second.at(step, corner.column));
      const float factors[] = {read(scales.first.at(step, lane)) * of_b, read(scales.first.at(step, lane + 8)) * of_b};
      pipeline.wait_until_full();
      const auto [a, b] = Producer::tiles(pipeline.stage(), {true, true});
      pin_all(part);
      fence_products();
      IMBREX_UNROLL
      for (unsigned k = 0; k < stage_k; k += 16)
        wgmma(A{}, B{}, part, describe<hopper>(a, true, first_row, k), describe<hopper>(b, true, 0, k), k > 0);
      commit_products();
      wait_for_products<0>();
      pin_all(part);
      pipeline.release_in_cluster(cluster_blocks);
      IMBREX_UNROLL
      for (unsigned i = 0; i < scale_side / 2; ++i)
        sums[i / 4].at[i % 4] = tile::fma(part[i / 4].at[i % 4], factors[i % 4 / 2], sums[i / 4].at[i % 4]);
    }
  }
};

inline bool has_fp8(const Context& context) { return specific_architecture(context) == hopper; }

// The product must not be a batch, and K must not be zero.
template <class Epilogue>
void multiply_in_fp8(const Context& context, const GemmWork& work, const Epilogue& epilogue) {
  const Shape& shape = work.result.shape;
  const Index size_k = round_up(work.size_k, scale_side);
  Temporaries temporaries(context);
  const auto quantised = [&](AnyMatrix from, Index lanes, NumberFormat format, bool shares_scale,
                             Matrix<const float>& scales) {
    const Index padded = round_up(lanes, scale_side);
    const QuantiseKernel kernel{{},
                                from,
                                lanes,
                                work.size_k,
                                format,
                                shares_scale,
                                temporaries.take<std::uint32_t>(padded * size_k / 4),
                                temporaries.take<float>(padded * size_k / scale_side)};
    launch(context, kernel.grid(), kernel);
    scales = {kernel.scales, padded, 1};
    return View{kernel.codes, {0, 0, 0, 0, 0, 0, size_k / 2, 1}, Format::float16};
  };
  Fp8Product product{work.formats, {}};
  const GemmOperands pairs{
      quantised(work.a.any_matrix(shape, 0), shape.rows(), work.formats.first, false, product.scales.first),
      quantised(work.b.any_matrix(shape, 0).transposed(), shape.columns(), work.formats.second, true,
                product.scales.second),
      size_k / 2};
  const GemmPlan plan(shape, pairs.size_k, multiprocessors(context), scale_side, 1, false);
  const auto producer = Fp8Product::Producer::of(pairs, {true, true}, shape, plan);
  if (!producer) throw std::runtime_error("this product is too large for FP8");
  const HopperGemmKernel<Fp8Product, Epilogue> kernel{{}, *producer, WarpEpilogue<Epilogue>(epilogue), product};
  launch(context, kernel.grid(), kernel);
}

}  // namespace imbrex::tile::cuda
