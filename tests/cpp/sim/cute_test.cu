// The simulator's layouts against CuTe's tables, so that it and the kernels cannot share a mistake. It runs on the
// host.
#include <gtest/gtest.h>

#include <cute/tensor.hpp>

#include "imbrex/tile/cuda/shared_tile.cuh"
#include "sim/cuda/layouts.h"

namespace imbrex::sim::cuda {
namespace {

// CuTe maps a lane and a value to an index by columns, and has B transposed.
template <class Instruction>
void expect_same_fragments(int packed) {
  using Traits = cute::MMA_Traits<Instruction>;
  const typename Traits::ALayout a;
  const typename Traits::BLayout b;
  const typename Traits::CLayout c;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < cute::size<1>(a); ++value) {
      const Cell cell = cell_of_a(lane, value, packed);
      EXPECT_EQ(cell.row + 16 * cell.column, a(lane, value));
    }
    for (int value = 0; value < cute::size<1>(b); ++value) {
      const Cell cell = cell_of_b(lane, value, packed);
      EXPECT_EQ(cell.column + 8 * cell.row, b(lane, value));
    }
    for (int value = 0; value < 4; ++value) {
      const Cell cell = cell_of_c(lane, value);
      EXPECT_EQ(cell.row + 16 * cell.column, c(lane, value));
    }
  }
}

// These tables count bits.
template <class Instruction>
void expect_same_loads(bool transposed) {
  const typename cute::Copy_Traits<Instruction>::SrcLayout source;
  const typename cute::Copy_Traits<Instruction>::DstLayout destination;
  for (int lane = 0; lane < 32; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Cell cell = cell_of_load(lane, value, transposed);
      EXPECT_EQ(source(cell.row, 16 * cell.column), destination(lane, 16 * value));
    }
  }
}

TEST(Cute, Fragments) {
  expect_same_fragments<cute::SM80_16x8x16_F32BF16BF16F32_TN>(2);
  expect_same_fragments<cute::SM80_16x8x16_F32F16F16F32_TN>(2);
  expect_same_fragments<cute::SM80_16x8x8_F32TF32TF32F32_TN>(1);
  expect_same_fragments<cute::SM75_16x8x8_F32F16F16F32_TN>(2);
}

TEST(Cute, MatrixLoads) {
  expect_same_loads<cute::SM75_U32x4_LDSM_N>(false);
  expect_same_loads<cute::SM75_U16x8_LDSM_T>(true);
}

TEST(Cute, Swizzle) {
  char memory[16 * 128];
  const tile::cuda::SharedTile<tile::Float16> halves{memory, 16, 1};
  for (int i = 0; i < 16 * 64; ++i) EXPECT_EQ(halves.at(i / 64, i % 64) - memory, (cute::Swizzle<3, 4, 3>{}(2 * i)));
}

}  // namespace
}  // namespace imbrex::sim::cuda
