#include "support.h"

namespace imbrex::test {
namespace {

using Map = OpsTest;

TEST_F(Map, BroadcastsOverAnyStrides) {
  for (int trial = 0; trial < 100; ++trial) {
    const Dims sizes{up_to(3), up_to(40), up_to(3), up_to(90)};
    Dims smaller = sizes;
    for (int axis = 0; axis < 4; ++axis) smaller[axis] = up_to(3) == 1 ? 1 : sizes[axis];
    const Tensor a = random_anyhow(sizes), b = random_anyhow(smaller), out = unwritten_anyhow(sizes);
    ops::mul(context(), a, b, out);
    ASSERT_TRUE(matches(out, [&](const Dims& index) { return at(a, index) * at(b, index); }, 0)) << "trial " << trial;
  }
}

TEST_F(Map, ATransposingCopyFillsManyCores) {
  const Tensor input = random({1031, 1100}).transposed();
  expect_same_bits_on_64_threads([&](const Context& context) {
    const Tensor out = unwritten(input.sizes);
    ops::copy(context, input, out);
    EXPECT_TRUE(values({out}) == values({input}));
    return values({out});
  });
}

TEST_F(Map, TakesOneWorkerOrOneForEachTask) {
  if (!target_traits(context()).has_cpu_kernels) GTEST_SKIP();
  const auto workers_for = [&](Index elements) {
    most_workers = 1;
    ops::copy(on_threads(16), random({elements}), unwritten({elements}));
    return most_workers;
  };
  EXPECT_EQ(workers_for(40 << 10), 1);
  EXPECT_EQ(workers_for(64 << 10), 8);
}

TEST_F(Map, DropoutDrawsOneMaskInEveryLayout) {
  const Tensor input = random({5, 33, 47}), seed = indices({}, 1000), expected = unwritten(input.sizes);
  ops::dropout(context(), input, {0.3, seed}, expected);
  for (int trial = 0; trial < 10; ++trial) {
    const Tensor out = unwritten_anyhow(input.sizes);
    ops::dropout(context(), input, {0.3, seed}, out);
    ASSERT_TRUE(values({out}) == values({expected}));
  }
}

TEST_F(Map, TheFirstAdamWStepFollowsTheGradientsSign) {
  const Dims sizes{37, 21};
  const Tensor before = random(sizes), gradient = random_anyhow(sizes), parameter = unwritten_anyhow(sizes);
  const ops::AdamWState state{unwritten_anyhow(sizes), unwritten_anyhow(sizes), {}};
  ops::copy(context(), before, parameter);
  for_each(sizes, [&](const Dims& index) { at(state.exp_avg, index) = at(state.exp_avg_sq, index) = 0; });
  ops::adamw(context(), {0.1, 0.9, 0.999, 0, 0.5}, parameter, gradient, state);
  EXPECT_TRUE(matches(parameter, [&](const Dims& index) {
    return 0.95 * at(before, index) - std::copysign(0.1, at(gradient, index));
  }));
}

}  // namespace
}  // namespace imbrex::test
