#include "support.h"

namespace imbrex::test {
namespace {

using Language = OpsTest;

Index index_at(const Tensor& indices, Index number) { return static_cast<const Index*>(indices.data)[number]; }

auto same_as(const Tensor& expected) {
  return [expected](const Dims& index) { return at(expected, index); };
}

TEST_F(Language, EmbeddingBothWays) {
  for (int trial = 0; trial < 30; ++trial) {
    const Index tokens = up_to(60), words = up_to(20), size = up_to(70), padding = up_to(words + 1) - 2;
    const Tensor ids = indices({tokens}, words), weight = random_anyhow({words, size});
    const Tensor out = unwritten_anyhow({tokens, size}), dout = random_anyhow(out.sizes);
    const Tensor dweight = unwritten_anyhow(weight.sizes);
    ops::embedding(context(), ids, weight, out);
    ops::embedding_backward(context(), dout, ids, padding, dweight);
    ASSERT_TRUE(matches(out, [&](const Dims& index) { return at(weight, {index_at(ids, index[0]), index[1]}); }, 0));
    ASSERT_TRUE(matches(dweight, [&](const Dims& index) {
      double total = 0;
      for (Index token = 0; token < tokens; ++token) {
        if (index_at(ids, token) == index[0] && index[0] != padding) total += at(dout, {token, index[1]});
      }
      return total;
    }));
  }
}

TEST_F(Language, RotaryTurnsPairsFromTheTwoHalves) {
  for (int trial = 0; trial < 20; ++trial) {
    const Index half = up_to(40);
    const Tensor x = random_anyhow({up_to(3), up_to(9), 2 * half}), out = unwritten_anyhow(x.sizes);
    const Tensor cos = random_anyhow(x.sizes.last(2)), sin = random_anyhow(cos.sizes);
    ops::rotary(context(), x, cos, sin, false, out);
    ASSERT_TRUE(matches(out, [&](const Dims& index) {
      const double partner = at(x, {index[0], index[1], (index[2] + half) % (2 * half)});
      return at(x, index) * at(cos, index) + (index[2] < half ? -partner : partner) * at(sin, index);
    }));
  }
}

TEST_F(Language, AddNormIsItsThreeSteps) {
  for (int trial = 0; trial < 20; ++trial) {
    const Dims sizes{up_to(20), 2 + up_to(100)};
    const Tensor x = random_anyhow(sizes), residual = random_anyhow(sizes), steps = unwritten(sizes);
    const Tensor total = unwritten_anyhow(sizes), out = unwritten_anyhow(sizes), expected = unwritten(sizes);
    const ops::Dropout dropout{trial % 3 * 0.25, indices({}, 1000)};
    ops::Norm norm{x,     sizes.last(1),  random(sizes.last(1)), {},
                   1e-5F, trial % 2 == 0, unwritten({sizes[0]}), unwritten({sizes[0]})};
    ops::add_norm(context(), norm, dropout, residual, total, out);
    ops::dropout(context(), x, dropout, expected);
    ops::add(context(), expected, residual, 1, steps);
    norm.input = steps;
    ops::norm(context(), norm, expected);
    ASSERT_TRUE(matches(total, same_as(steps), 0));
    // On a GPU, the order of a row's sum depends on whether every operand lies in whole chunks.
    ASSERT_TRUE(matches(out, same_as(expected), gpu_architecture(context()) > 0 ? 2e-7 : 0));
  }
}

TEST_F(Language, AGatedLayersBackwardIsItsStepsWithOrWithoutDeadRows) {
  for (int trial = 0; trial < 20; ++trial) {
    const Index m = up_to(80), n = up_to(40), k = up_to(70);
    const ops::Activated gate{ops::Activation::silu, random_anyhow({m, k}), random_anyhow({m, k})};
    const Tensor weight = random_anyhow({n, k}), dout = random_anyhow({m, n});
    for_each(dout.sizes, [&](const Dims& index) { at(dout, index) *= trial % 2 == 0 && index[0] % 3 > 0 ? 0 : 1; });
    const Tensor dx = unwritten_anyhow({m, k}), dgain = unwritten_anyhow({m, k}), dweight = unwritten_anyhow({n, k});
    ops::activated_linear_backward(context(), dout, gate, weight, {dx, dweight, {}}, dgain);

    const Tensor value = unwritten({m, k}), dvalue = unwritten({m, k});
    const Tensor expected[] = {unwritten({m, k}), unwritten({m, k}), unwritten({n, k})};
    ops::activate(context(), gate, value);
    ops::linear_backward(context(), dout, {}, weight, {dvalue, {}, {}});
    ops::matmul(context(), dout.transposed(), value, expected[2]);
    ops::activate_backward(context(), gate, dvalue, expected[0], expected[1]);
    ASSERT_TRUE(matches(dx, same_as(expected[0])));
    ASSERT_TRUE(matches(dgain, same_as(expected[1])));
    ASSERT_TRUE(matches(dweight, same_as(expected[2])));
  }
}

TEST_F(Language, LinearCrossEntropyIsItsStepsOverSeveralChunks) {
  constexpr Index rows = 1700, classes = 21, size = 9;
  const Tensor x = random_anyhow({rows, size}), weight = random_anyhow({classes, size}), bias = random({classes});
  const ops::LinearCrossEntropy fused{{x, indices({rows}, classes), {}, 3, 0.1F, ops::Reduction::sum}, weight, bias};
  const Tensor loss = unwritten({}), statistics = unwritten({rows, 3}), dloss = random({});
  const Tensor got[] = {unwritten_anyhow(x.sizes), unwritten_anyhow(weight.sizes), unwritten(bias.sizes)};
  ops::linear_cross_entropy(context(), fused, loss, statistics);
  ops::linear_cross_entropy_backward(context(), fused, statistics, dloss, {got[0], got[1], got[2]});

  ops::CrossEntropy plain = fused.loss;
  plain.input = unwritten({rows, classes});
  const Tensor plain_loss = unwritten({}), dlogits = unwritten({rows, classes});
  const Tensor expected[] = {unwritten(x.sizes), unwritten(weight.sizes), unwritten(bias.sizes)};
  ops::linear(context(), x, weight, bias, plain.input);
  ops::cross_entropy(context(), plain, plain_loss, statistics);
  ops::cross_entropy_backward(context(), plain, statistics, dloss, dlogits);
  ops::linear_backward(context(), dlogits, x, weight, {expected[0], expected[1], expected[2]});
  EXPECT_TRUE(matches(loss, same_as(plain_loss)));
  for (int i = 0; i < 3; ++i) EXPECT_TRUE(matches(got[i], same_as(expected[i]))) << "gradient " << i;
}

}  // namespace
}  // namespace imbrex::test
