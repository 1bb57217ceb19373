#include "support.h"

namespace imbrex::test {
namespace {

using Gemm = OpsTest;

double product_at(const Tensor& a, const Tensor& b, const Dims& index) {
  double total = 0;
  Dims in_a = index, in_b = index;
  for (Index k = 0; k < a.sizes[-1]; ++k) {
    in_a[-1] = in_b[-2] = k;
    total += static_cast<double>(at(a, in_a)) * at(b, in_b);
  }
  return total;
}

TEST_F(Gemm, AnyStridesAndRaggedSizes) {
  for (int trial = 0; trial < 60; ++trial) {
    const Index batch = up_to(2), m = up_to(trial % 3 == 0 ? 6 : 60), n = up_to(trial % 4 == 0 ? 6 : 90),
                k = up_to(trial % 10 == 0 ? 900 : 40);
    const Tensor a = random_anyhow({batch, m, k}), b = random_anyhow({trial % 2 == 0 ? 1 : batch, k, n});
    const Tensor c = unwritten_anyhow({batch, m, n});
    ops::matmul(context(), a, b, c);
    ASSERT_TRUE(matches(c, [&](const Dims& index) { return product_at(a, b, index); })) << "trial " << trial;
  }
}

TEST_F(Gemm, LinearBothWays) {
  for (int trial = 0; trial < 40; ++trial) {
    const Index m = up_to(trial % 4 == 0 ? 1000 : 30), n = up_to(70), k = up_to(30);
    const Tensor x = random_anyhow({m, k}), w = random_anyhow({n, k}), bias = random_anyhow({n}),
                 dy = random_anyhow({m, n});
    const Tensor y = unwritten_anyhow({m, n}), dx = unwritten_anyhow({m, k}), dw = unwritten_anyhow({n, k}),
                 db = unwritten_anyhow({n});
    ops::linear(context(), x, w, bias, y);
    ops::linear_backward(context(), dy, x, w, {dx, dw, db});
    SCOPED_TRACE(trial);
    ASSERT_TRUE(matches(y, [&](const Dims& index) { return product_at(x, w.transposed(), index) + at(bias, index); }));
    ASSERT_TRUE(matches(dx, [&](const Dims& index) { return product_at(dy, w, index); }));
    ASSERT_TRUE(matches(dw, [&](const Dims& index) { return product_at(dy.transposed(), x, index); }));
    ASSERT_TRUE(matches(db, [&](const Dims& index) {
      double total = 0;
      for (Index row = 0; row < m; ++row) total += at(dy, {row, index[0]});
      return total;
    }));
  }
}

TEST_F(Gemm, ALargeOutputFillsManyCores) {
  const Tensor x = random({300, 500}), w = random({400, 500}), bias = random({400});
  expect_same_bits_on_64_threads([&](const Context& context) {
    const Tensor y = unwritten({300, 400});
    ops::linear(context, x, w, bias, y);
    return values({y});
  });
}

TEST_F(Gemm, ASmallWeightGradientFillsManyCores) {
  const Tensor x = random({30000, 32}), dy = random({30000, 24});
  for (const bool by_columns : {false, true}) {
    expect_same_bits_on_64_threads([&](const Context& context) {
      const Tensor dw = by_columns ? unwritten({32, 24}).transposed() : unwritten({24, 32}), db = unwritten({24});
      ops::linear_backward(context, dy, x, {}, {{}, dw, db});
      return values({dw, db});
    });
  }
}

TEST_F(Gemm, AWrongArgumentIsNamedAndNothingIsWritten) {
  const Tensor y = unwritten({3, 5});
  try {
    ops::linear(context(), random({3, 4}), random({5, 4}), random({6}), y);
    FAIL();
  } catch (const ArgumentError& error) {
    EXPECT_STREQ(error.what(), "linear: bias must have shape [5], but has [6]");
  }
  EXPECT_TRUE(std::isnan(at(y, {0, 0})));
}

}  // namespace
}  // namespace imbrex::test
