// The simulator's layouts against CuTe's tables, so that it and the kernels cannot share a mistake. It runs on the
// host.
#include <gtest/gtest.h>

#include <cute/tensor.hpp>

#include "imbrex/tile/cuda/hopper/descriptors.cuh"
#include "sim/cuda/layouts.h"
#include "sim/cuda/numbers.h"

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

// CuTe numbers a quadpair's eight threads, and its tiles have 8 rows.
template <class Instruction>
void expect_same_quadpairs(bool transposes_a, bool transposes_b) {
  using Traits = cute::MMA_Traits<Instruction>;
  const auto index = [](Cell cell) { return cell.row + 8 * cell.column; };
  for (int thread = 0; thread < 8; ++thread) {
    for (int quadpair = 0; quadpair < 4; ++quadpair) {
      const int lane = typename Traits::ThrID{}(thread) + 4 * quadpair;
      EXPECT_EQ(quadpair_of(lane), quadpair);
      for (int value = 0; value < 4; ++value) {
        EXPECT_EQ(index(cell_of_quadpair_operand(lane, value, transposes_a)),
                  typename Traits::ALayout{}(thread, value));
        EXPECT_EQ(index(cell_of_quadpair_operand(lane, value, transposes_b)),
                  typename Traits::BLayout{}(thread, value));
      }
      for (int value = 0; value < 8; ++value)
        EXPECT_EQ(index(cell_of_quadpair_sums(lane, value)), typename Traits::CLayout{}(thread, value));
    }
  }
}

TEST(Cute, VoltasFragments) {
  expect_same_quadpairs<cute::SM70_8x8x4_F32F16F16F32_TN>(false, false);
  expect_same_quadpairs<cute::SM70_8x8x4_F32F16F16F32_TT>(false, true);
  expect_same_quadpairs<cute::SM70_8x8x4_F32F16F16F32_NN>(true, false);
  expect_same_quadpairs<cute::SM70_8x8x4_F32F16F16F32_NT>(true, true);
}

TEST(Cute, MatrixStores) {
  using Traits = cute::Copy_Traits<cute::SM90_U32x4_STSM_N>;
  for (int i = 0; i < 32 * 8; ++i) {
    const Cell cell = cell_of_load(i / 8, i % 8, false);
    EXPECT_EQ(Traits::SrcLayout{}(i / 8, i % 8 * 16), Traits::DstLayout{}(cell.row, 16 * cell.column));
  }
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

TEST(Cute, GroupFragments) {
  const cute::GMMA::CLayout_64x256 sums;
  const cute::GMMA::ALayout_64x16 a;
  for (int thread = 0; thread < 128; ++thread) {
    for (int value = 0; value < 128; ++value) {
      const Cell cell = cell_of_group_sums(thread, value);
      EXPECT_EQ(cell.row + 64 * cell.column, sums(thread, value));
    }
    for (int value = 0; value < 8; ++value) {
      const Cell cell = cell_of_group_a(thread, value);
      EXPECT_EQ(cell.row + 64 * cell.column, a(thread, value));
    }
  }
}

// CuTe's descriptor for 256 lanes of a stage is ours, and the simulator finds each element where CuTe's layout has it.
template <bool IsAlong, class Layout>
void expect_same_descriptors(Layout layout) {
  alignas(1024) static cute::half_t memory[256 * 64];
  const auto stage = cute::make_tensor(cute::make_smem_ptr(memory), layout);
  const auto step = cute::local_tile(stage, cute::Shape<cute::_256, cute::_16>{}, cute::make_coord(0, 0));
  const tile::cuda::BoxTile tile{reinterpret_cast<char*>(memory), IsAlong ? 256 : 64, IsAlong ? 1 : 4};
  const unsigned panel_step = IsAlong ? 16 : tile.rows * 128;

  testing::internal::CaptureStdout();  // on a host it has no address to give, and says so
  cute::GmmaDescriptor hoppers =
      cute::GMMA::make_gmma_desc<IsAlong ? cute::GMMA::Major::K : cute::GMMA::Major::MN>(step);
  auto blackwells = cute::UMMA::make_umma_desc<IsAlong ? cute::UMMA::Major::K : cute::UMMA::Major::MN>(step);
  testing::internal::GetCapturedStdout();
  hoppers.bitfield.start_address_ = blackwells.start_address_ = 2048 >> 4;
  EXPECT_EQ(tile::cuda::descriptor_of(tile::cuda::hopper, 2048, panel_step), hoppers.desc_);
  EXPECT_EQ(tile::cuda::descriptor_of(tile::cuda::blackwell, 2048, panel_step), blackwells.desc_);

  for (const Described described : {Described(hoppers.desc_, false), Described(blackwells.desc_, true)}) {
    EXPECT_TRUE(described.is_known);
    for (int i = 0; i < 256 * 16; ++i)
      ASSERT_EQ(described.address(i / 16, i % 16, 2, !IsAlong) - 2048, 2 * (&step(i / 16, i % 16) - memory));
  }
  for (int i = 0; i < 256 * 64; ++i)
    ASSERT_EQ(IsAlong ? tile.at(i / 64, i % 64) : tile.at(i % 64, i / 64),
              reinterpret_cast<char*>(&stage(i / 64, i % 64)));
}

TEST(Cute, Descriptors) {
  const cute::Shape<cute::_256, cute::_64> shape;
  expect_same_descriptors<true>(cute::tile_to_shape(cute::GMMA::Layout_K_SW128_Atom<cute::half_t>{}, shape));
  expect_same_descriptors<false>(
      cute::tile_to_shape(cute::GMMA::Layout_MN_SW128_Atom<cute::half_t>{}, shape, cute::Step<cute::_2, cute::_1>{}));
}

TEST(Cute, InstructionDescriptors) {
  using cute::UMMA::Major;
  const std::uint32_t brain =
      cute::UMMA::make_instr_desc<cute::bfloat16_t, cute::bfloat16_t, float, 128, 256, Major::K, Major::MN>().desc_;
  const std::uint32_t half =
      cute::UMMA::make_instr_desc<cute::half_t, cute::half_t, float, 128, 32, Major::MN, Major::K>().desc_;
  EXPECT_EQ(tile::cuda::kind_of_product(tile::Format::bfloat16, 128, 256, {true, false}), brain);
  EXPECT_EQ(tile::cuda::kind_of_product(tile::Format::float16, 128, 32, {false, true}), half);
  const ProductKind kind(brain);
  EXPECT_TRUE(kind.is_known && kind.a_format == 1 && kind.b_format == 1 && !kind.transposes_a && kind.transposes_b);
  EXPECT_EQ(kind.rows * 1000 + kind.columns, 128256);
}

// In bits: thread t gets eight words of lane t.
TEST(Cute, TensorMemoryLoads) {
  using Traits = cute::Copy_Traits<cute::SM100_TMEM_LOAD_32dp32b8x>;
  for (int i = 0; i < 32 * 8; ++i)
    EXPECT_EQ(Traits::ValID{}(Traits::DstLayout{}(i / 8, i % 8 * 32)), (i / 8 << 16 | i % 8) * 32);
}

template <class Theirs>
void expect_same_bytes(Number type, float largest) {
  for (std::uint32_t bits = 0; bits < 0x10000; ++bits) {
    const float x = tile::Float16::widen(bits);
    if (!(std::abs(x) <= largest)) continue;
    ASSERT_EQ(encode_byte(type, x), Theirs(x).storage) << x;
    ASSERT_EQ(decode(type, Theirs(x).storage), static_cast<float>(Theirs(x)));
  }
}

TEST(Cute, Fp8) {
  expect_same_bytes<cute::float_e4m3_t>(Number::e4m3, tile::cuda::E4M3::largest);
  expect_same_bytes<cute::float_e5m2_t>(Number::e5m2, tile::cuda::E5M2::largest);
}

}  // namespace
}  // namespace imbrex::sim::cuda
