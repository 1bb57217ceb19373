// Hopper's and Blackwell's kernels through the public operators, on random operands, and with faults planted in them.
#include <utility>

#include "imbrex/ops.h"
#include "imbrex/tile/cuda/hopper/gemm_plan.cuh"
#include "support.h"

namespace imbrex::test {
namespace {

using sim::cuda::Omission;
using tile::cuda::blackwell;
using tile::cuda::GemmPlan;
using tile::cuda::hopper;

class TensorCores : public Simulator {
 protected:
  void SetUp() override {
    ASSERT_EQ(target_name(), "sim-sm90");
    Simulator::SetUp();
    device.architecture = hopper;
    device.multiprocessors = 1;
  }

  Tensor random(const Dims& sizes) {
    auto* bits = static_cast<std::uint16_t*>(workspace.take(2 * sizes.product()));
    std::generate_n(bits, sizes.product(), [&] { return tile::BFloat16::narrow(normal(generator)); });
    return Tensor::dense(bits, sizes, bfloat16);
  }

  static double at(const Tensor& matrix, Index row, Index column) {
    return float(static_cast<tile::BFloat16*>(matrix.data)[row * matrix.strides[0] + column * matrix.strides[1]]);
  }

  // Within the rounding of the result, in every element.
  static void expect_product(const Tensor& a, const Tensor& b, const Tensor& c, const ops::Optional& bias = {}) {
    for (Index i = 0; i < c.elements(); ++i) {
      const Index row = i / c.sizes[1], column = i % c.sizes[1];
      double exact = bias ? at(bias->unsqueezed(0), 0, column) : 0;
      for (Index k = 0; k < a.sizes[1]; ++k) exact += at(a, row, k) * at(b, k, column);
      ASSERT_NEAR(at(c, row, column), exact, std::abs(exact) / 256 + 1e-3) << row << ", " << column;
    }
  }

  // Each product has at least four tiles for the one block, and more steps in a tile than the ring has stages.
  void expect_three_products(Index sim::cuda::Counters::* counter) {
    const Index tokens = 328, inputs = 392, outputs = 264;
    const Tensor x = random({tokens, inputs}), weight = random({outputs, inputs}), y = random({tokens, outputs});
    const Tensor dx = random(x.sizes), dweight = random(weight.sizes), dy = random(y.sizes);
    const auto expect_counted = [&] {
      EXPECT_GE(device.counters.*counter, tokens * inputs * outputs);
      EXPECT_GT(device.counters.box_loads, 4 * 4 * 2);
      EXPECT_EQ(device.counters.matrix_products, 0);
      EXPECT_EQ(device.counters.launches, 1);
      EXPECT_EQ(device.counters.box_stores > 0, device.architecture == hopper);
      device.counters = {};
    };
    ops::linear(context, x, weight, {}, y);
    expect_counted();
    ops::linear_backward(context, dy, {}, weight, {dx, {}, {}});
    expect_counted();
    ops::linear_backward(context, dy, x, {}, {{}, dweight, {}});
    expect_counted();
    expect_product(x, weight.transposed(), y);
    expect_product(dy, weight, dx);
    expect_product(dy.transposed(), x, dweight);
  }

  // The plan must be the one that the test is for.
  void expect_linear(int multiprocessors, Index rows, Index columns, Index size_k, const std::string& wanted) {
    const auto plan = GemmPlan::fastest({{1, 1, 1, 1, 1, 1, rows, columns}}, size_k, multiprocessors,
                                        device.architecture == hopper, true);
    ASSERT_EQ(std::to_string(plan.columns()) + (plan.cluster_blocks() > 1 ? " cluster" : "") +
                  (plan.splits() ? " split" : ""),
              wanted);
    device.multiprocessors = multiprocessors;
    const Tensor x = random({rows, size_k}), weight = random({size_k, columns}), bias = random({columns}),
                 y = random({rows, columns});
    device.counters = {};
    ops::linear(context, x, weight.transposed(), bias, y);
    EXPECT_EQ(device.counters.multicasts > 0, plan.cluster_blocks() > 1);
    EXPECT_EQ(device.counters.launches, plan.splits() ? 2 : 1);
    expect_product(x, weight, y, bias);
  }

  std::string fault_without(int architecture, Omission omission) {
    device.architecture = architecture;
    device.omission = omission;
    try {
      ops::linear(context, random({128, 64}), random({256, 64}), {}, random({128, 256}));
    } catch (const std::runtime_error& fault) {
      return fault.what();
    }
    return "";
  }

  Context context{&workspace, {}};
  std::mt19937 generator{0};  // NOLINT(cert-msc32-c, cert-msc51-cpp)
  std::normal_distribution<float> normal;
};

TEST_F(TensorCores, AllThreeProductsGoThroughWgmma) {
  expect_three_products(&sim::cuda::Counters::wgmma_multiply_adds);
}

TEST_F(TensorCores, AllThreeProductsGoThroughTcgen05) {
  device.architecture = blackwell;
  expect_three_products(&sim::cuda::Counters::tcgen05_multiply_adds);
}

TEST_F(TensorCores, NarrowTilesAreTakenInTurn) { expect_linear(1, 328, 104, 456, "128"); }
TEST_F(TensorCores, AClusterSharesItsLoadsOfWideTiles) { expect_linear(2, 200, 456, 2120, "256 cluster"); }
TEST_F(TensorCores, AClusterSharesItsLoadsOfNarrowTiles) { expect_linear(2, 136, 328, 456, "128 cluster"); }
TEST_F(TensorCores, SharesOfKCrossTiles) { expect_linear(4, 24, 712, 6152, "256 split"); }
TEST_F(TensorCores, ClustersSplitK) { expect_linear(6, 136, 72, 4104, "128 cluster split"); }

TEST_F(TensorCores, BlackwellSplitsK) {
  device.architecture = blackwell;
  expect_linear(3, 24, 264, 4104, "256 split");
}

TEST_F(TensorCores, WhatTmaCannotAddressGoesToAmperesKernel) {
  Tensor repeated = random({40, 64});
  repeated.strides[0] = 0;
  const Tensor b = random({64, 24}), c = random({40, 24});
  ops::matmul(context, repeated, b, c);
  expect_product(repeated, b, c);
  EXPECT_EQ(device.counters.wgmma_multiply_adds, 0);
  EXPECT_GT(device.counters.matrix_products, 0);
}

TEST_F(TensorCores, AttentionTakesSevenProductsOrNineIfItMustRepeat) {
  for (const Index size : {64, 128}) {
    const Dims sizes{1, 256, size};
    const Index product = size * 256 * 256;
    const ops::Attention problem{random(sizes), random(sizes), random(sizes), {}, 0.1F};
    const Tensor out = random(sizes), statistics = Tensor::dense(workspace.take(2048), {1, 2, 256});
    device.counters = {};
    ops::attention(context, problem, out, statistics);
    EXPECT_EQ(device.counters.wgmma_multiply_adds, 2 * product);
    for (const bool is_deterministic : {false, true}) {
      context.is_deterministic = is_deterministic;
      device.counters = {};
      ops::attention_backward(context, problem, out, statistics, out,
                              {random(sizes), random(sizes), random(sizes), {}});
      EXPECT_EQ(device.counters.wgmma_multiply_adds, is_deterministic ? 0 : 5 * product);
      EXPECT_EQ(device.counters.matrix_products * 16 * 8 * 16, is_deterministic ? 7 * product : 0);
    }
  }
}

TEST_F(TensorCores, AdamWTakesManyTensorsInALaunch) {
  std::vector<ops::AdamWUpdate> updates;
  for (Index size = 1; size <= 100; ++size)
    updates.push_back({random({size}), random({size}), {random({size}), random({size}), {}, 1, random({size})}});
  ops::adamw_all(context, {}, updates);
  EXPECT_EQ(device.counters.launches, 2);
}

TEST_F(TensorCores, RemovedInstructionsAreReported) {
  using Kind = Omission::Kind;
  EXPECT_EQ(fault_without(hopper, {}), "");
  EXPECT_TRUE(mentions(fault_without(hopper, {Kind::product_wait, 1}), "an accumulator was read before its wait"));
  EXPECT_TRUE(mentions(fault_without(hopper, {Kind::wait, 2}), "a stage is overwritten in flight"));
  EXPECT_TRUE(mentions(fault_without(hopper, {Kind::wait, 4}), "a store still reading"));
  EXPECT_TRUE(mentions(fault_without(hopper, {Kind::proxy_fence, 1}), "a proxy fence is missing"));
  EXPECT_TRUE(mentions(fault_without(hopper, {Kind::phase_wait, 0}), "a wait is missing"));
  EXPECT_TRUE(mentions(fault_without(blackwell, {Kind::release, 0}), "without releasing its tensor memory"));
}

}  // namespace
}  // namespace imbrex::test
