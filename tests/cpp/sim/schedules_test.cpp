// The real kernels, seen through the simulator's counters and with faults planted in them.
#include "support.h"
#include "targets/simulated_cuda.h"

namespace imbrex::test {
namespace {

using sim::cuda::Omission;
using tile::Format;

class Schedules : public Simulator {
 protected:
  // Small whole numbers, which every format holds and multiplies exactly.
  static float number(Index row, Index column) {
    return static_cast<float>((row * 7 + column * 3 + row * column) % 5 - 2);
  }

  tile::View matrix(Index rows, Index columns, Format format, bool by_rows = true) {
    const Index bytes = rows * columns * (format == Format::float32 ? 4 : 2);
    const tile::View view{
        workspace.take(bytes), {0, 0, 0, 0, 0, 0, by_rows ? columns : 1, by_rows ? 1 : rows}, format, bytes};
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column) {
        void* element = view.any_matrix({}, 0).from(row, column).data;
        const float x = number(row, column);
        const std::uint32_t bits = format == Format::float32   ? tile::to_bits(x)
                                   : format == Format::float16 ? tile::Float16::narrow(x)
                                                               : tile::BFloat16::narrow(x);
        std::memcpy(element, &bits, bytes / rows / columns);
      }
    }
    return view;
  }

  // Whether the product and the sums of A's rows are right.
  bool multiplies(Index side, Index size_k, Format format, int layouts = 0) {
    const tile::GemmWork work{{{{1, 1, 1, 1, 1, 1, side, side}}, {matrix(side, side, Format::float32)}},
                              size_k,
                              matrix(side, size_k, format, layouts % 2 == 0),
                              matrix(size_k, side, format, layouts / 2 == 0),
                              {},
                              static_cast<float*>(workspace.take(side * sizeof(float)))};
    device.counters = {};
    simulated_cuda_target().launch(context, kernels::NoEpilogue{}, work);
    const auto c = work.result.operands[0].matrix<float>({}, 0);
    bool right = true;
    for (Index row = 0; row < side; ++row) {
      for (Index column = 0; column < side; ++column) {
        float product = 0, sum = 0;
        for (Index k = 0; k < size_k; ++k) product += number(row, k) * number(k, column), sum += number(row, k);
        right &= *c.at(row, column) == product && work.bias_gradient[row] == sum;
      }
    }
    return right;
  }

  // Of eight orders of the warps.
  int wrong_products(Omission omission) {
    device.omission = omission;
    int wrong = 0;
    for (int i = 0; i < 8; ++i) wrong += multiplies(128, 320, Format::bfloat16) ? 0 : 1;
    return wrong;
  }

  void expect_no_conflicts_in_main_loop(Format format) {
    for (int layouts = 0; layouts < 4; ++layouts) {
      ASSERT_TRUE(multiplies(128, 32, format, layouts));
      const sim::cuda::Counters one_stage = device.counters;
      ASSERT_TRUE(multiplies(128, 256, format, layouts));
      EXPECT_GT(device.counters.matrix_products, 3 * one_stage.matrix_products);
      EXPECT_EQ(device.counters.bank_conflicts, one_stage.bank_conflicts) << "layouts " << layouts;
    }
  }

  Context context{&workspace, {}};
};

TEST_F(Schedules, GemmIsRightInEveryOrder) { EXPECT_EQ(wrong_products({}), 0); }
TEST_F(Schedules, ARemovedWaitIsCaught) { EXPECT_EQ(wrong_products({Omission::Kind::wait, 2}), 8); }
TEST_F(Schedules, ARemovedBarrierIsCaught) { EXPECT_GE(wrong_products({Omission::Kind::barrier, 2}), 6); }

TEST_F(Schedules, GemmsMainLoopHasNoBankConflicts) {
  context.precision = Precision::high;
  for (const Format format : {Format::bfloat16, Format::float16, Format::float32})
    expect_no_conflicts_in_main_loop(format);
}

TEST_F(Schedules, VoltaAndTuringMultiplyHalvesAlone) {
  for (const int architecture : {tile::cuda::volta, tile::cuda::turing}) {
    device.architecture = architecture;
    expect_no_conflicts_in_main_loop(Format::float16);
    for (int layouts = 0; layouts < 4; ++layouts) EXPECT_TRUE(multiplies(137, 75, Format::float16, layouts));
    EXPECT_THROW(multiplies(8, 8, Format::bfloat16), std::runtime_error);
  }
}

TEST_F(Schedules, KIsSplitForASmallResult) {
  for (int layouts = 0; layouts < 4; ++layouts) {
    EXPECT_TRUE(multiplies(24, 1608, Format::bfloat16, layouts));
    EXPECT_EQ(device.counters.launches, 3);  // the parts, their sum, and the sum of the rows' sums
  }
}

TEST_F(Schedules, MapAndRowsMoveWholeChunks) {
  for (const Format format : {Format::float32, Format::bfloat16}) {
    const tile::Shape shape{{1, 1, 1, 1, 1, 1, 5, 1032}};
    const tile::View x = matrix(5, 1032, format), y = matrix(5, 1032, format);
    device.counters = {};
    simulated_cuda_target().launch(context, kernels::Copy<float>{}, tile::Work{shape, {x, y}});
    EXPECT_EQ(device.counters.bytes_read, x.bytes);
    simulated_cuda_target().launch(context, kernels::Softmax<float>{}, tile::Work{shape, {x, {}, y}});
    EXPECT_EQ(device.counters.bytes_written, 2 * y.bytes);
    EXPECT_EQ(device.counters.narrow_bytes, 0);
  }
}

TEST_F(Schedules, RowsOfAnyLengthMoveWholeChunksBetweenTheirEnds) {
  for (const Format format : {Format::float32, Format::bfloat16}) {
    const tile::View x = matrix(9, 5027, format), y = matrix(9, 5027, format);
    device.counters = {};
    simulated_cuda_target().launch(context, kernels::Softmax<float>{},
                                   tile::Work{{{1, 1, 1, 1, 1, 1, 9, 5027}}, {x, {}, y}});
    EXPECT_EQ(device.counters.bytes_written, y.bytes);
    EXPECT_LT(device.counters.narrow_bytes, (device.counters.bytes_read + y.bytes) * 15 / 5027);
  }
}

TEST_F(Schedules, AttentionHasNoBankConflictsAndFitsTheSmallestGpu) {
  device.architecture = 89;
  for (const Format format : {Format::float32, Format::float16}) {
    const auto side = [&] { return matrix(40, 256, format); };
    const tile::AttentionBackwardWork work{{{{1, 1, 1, 1, 1, 1, 40, 40}},
                                            256,
                                            256,
                                            side(),
                                            side(),
                                            side(),
                                            {},
                                            side(),
                                            tile::MaskKind::none,
                                            matrix(2, 40, Format::float32)},
                                           side(),
                                           side(),
                                           side(),
                                           side(),
                                           {}};
    const kernels::Attention<float> body{0.01F, false, 0};
    simulated_cuda_target().launch(context, body, static_cast<const tile::AttentionWork&>(work));
    simulated_cuda_target().launch(context, body, work);
  }
  EXPECT_GT(device.counters.matrix_loads, 0);
  EXPECT_EQ(device.counters.bank_conflicts, 0);
}

}  // namespace
}  // namespace imbrex::test
