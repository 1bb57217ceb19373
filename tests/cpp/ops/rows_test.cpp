#include <map>

#include "support.h"

namespace imbrex::test {
namespace {

using Rows = OpsTest;

TEST_F(Rows, SumsOverAnyAxes) {
  for (int trial = 0; trial < 80; ++trial) {
    const Dims sizes =
        trial % 16 == 0 ? Dims{1, 2, 2, 16384 + up_to(5000)} : Dims{up_to(4), up_to(40), up_to(3), up_to(40)};
    Dims kept = sizes;
    for (int axis = 0; axis < 4; ++axis) kept[axis] = up_to(2) == 1 ? 1 : sizes[axis];
    const Tensor input = random_anyhow(sizes), out = unwritten_anyhow(kept);
    ops::sum(context(), input, out);
    std::map<const float*, double> exact;
    for_each(sizes, [&](const Dims& index) { exact[&at(out, index)] += at(input, index); });
    ASSERT_TRUE(matches(out, [&](const Dims& index) { return exact[&at(out, index)]; }, 5e-6)) << "trial " << trial;
  }
}

TEST_F(Rows, SoftmaxAlongAnyAxis) {
  for (int trial = 0; trial < 30; ++trial) {
    const Dims sizes{up_to(5), up_to(20), up_to(100)};
    const int axis = trial % 3;
    const Tensor input = random_anyhow(sizes), out = unwritten_anyhow(sizes);
    ops::softmax(context(), input, axis, out);
    ASSERT_TRUE(matches(out,
                        [&](Dims index) {
                          const double own = at(input, index);
                          double total = 0;
                          for (index[axis] = 0; index[axis] < sizes[axis]; ++index[axis])
                            total += std::exp(at(input, index) - own);
                          return 1 / total;
                        }))
        << "trial " << trial;
  }
}

TEST_F(Rows, LayerNormStandardisesEachRow) {
  for (int trial = 0; trial < 30; ++trial) {
    const Index rows = up_to(20), columns = 2 + up_to(200);
    const Tensor input = random_anyhow({rows, columns}), out = unwritten_anyhow(input.sizes);
    ops::norm(context(), {input, {columns}, {}, {}, 0, true, unwritten({rows}), unwritten({rows})}, out);
    ASSERT_TRUE(matches(out,
                        [&](const Dims& index) {
                          double mean = 0, square = 0;
                          for (Index column = 0; column < columns; ++column) {
                            const double x = at(input, {index[0], column});
                            mean += x / static_cast<double>(columns);
                            square += x * x / static_cast<double>(columns);
                          }
                          return (at(input, index) - mean) / std::sqrt(square - mean * mean);
                        }))
        << "trial " << trial;
  }
}

TEST_F(Rows, LayerNormsColumnSumsFillManyCores) {
  const Tensor input = random({4001, 300}), dout = random(input.sizes), gain = random({300});
  expect_same_bits_on_64_threads([&](const Context& context) {
    const Tensor out = unwritten(input.sizes), mean = unwritten({4001}), rstd = unwritten({4001});
    const Tensor dinput = unwritten(input.sizes), dgain = unwritten({300}), dbias = unwritten({300});
    const ops::Norm norm{input, {300}, gain, {}, 1e-5F, true, mean, rstd};
    ops::norm(context, norm, out);
    ops::norm_backward(context, norm, {}, dout, {}, {dinput, {}, dgain, dbias});
    return values({out, dinput, dgain, dbias});
  });
}

TEST_F(Rows, OneLongSumFillsManyCores) {
  const Tensor input = random({1500001});
  expect_same_bits_on_64_threads([&](const Context& context) {
    const Tensor out = unwritten({});
    ops::sum(context, input, out);
    return values({out});
  });
}

TEST_F(Rows, CrossEntropysGradientIsTheSoftmaxLessTheTarget) {
  const ops::CrossEntropy problem{random_anyhow({9, 37}), indices({9}, 37), {}, -100, 0, ops::Reduction::sum};
  const Tensor loss = unwritten({}), statistics = unwritten({9, 3}), softmax = unwritten({9, 37}),
               dinput = unwritten_anyhow({9, 37});
  ops::cross_entropy(context(), problem, loss, statistics);
  ops::cross_entropy_backward(context(), problem, statistics, loss, dinput);
  ops::softmax(context(), problem.input, 1, softmax);
  const auto* target = static_cast<const Index*>(problem.target.data);
  EXPECT_TRUE(matches(dinput, [&](const Dims& index) {
    return at(loss, {}) * (at(softmax, index) - (index[1] == target[index[0]] ? 1. : 0.));
  }));
}

TEST_F(Rows, AClassOutOfRangeIsRefused) {
  const ops::CrossEntropy problem{random({50, 3}), indices({50}, 4), {}};
  EXPECT_THROW(ops::cross_entropy(context(), problem, unwritten({}), unwritten({50, 3})), std::out_of_range);
}

}  // namespace
}  // namespace imbrex::test
