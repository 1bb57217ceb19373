#include "support.h"

namespace imbrex::test {
namespace {

using Convolution = OpsTest;

TEST_F(Convolution, OfAnyLengthAndStrides) {
  for (int trial = 0; trial < 10; ++trial) {
    const Index taps = up_to(7), padding = up_to(taps) - 1, channels = up_to(40), length = up_to(12);
    const Tensor x = random_anyhow({2, length, channels}), w = random_anyhow({taps, channels});
    const Tensor bias = random({channels}), y = unwritten_anyhow({2, up_to(15), channels}), dw = unwritten(w.sizes);
    const auto padded = [&](Index entry, Index t, Index channel) -> double {
      return t >= padding && t - padding < length ? at(x, {entry, t - padding, channel}) : 0;
    };
    ops::depthwise_conv(context(), x, w, bias, padding, y);
    ASSERT_TRUE(matches(y, [&](const Dims& i) {
      double total = at(bias, i);
      for (Index tap = 0; tap < taps; ++tap) total += at(w, {tap, i[2]}) * padded(i[0], i[1] + tap, i[2]);
      return total;
    }));
    ops::depthwise_conv_backward(context(), y, x, padding, dw);
    ASSERT_TRUE(matches(dw, [&](const Dims& i) {
      double total = 0;
      for_each(y.sizes.without_last(1),
               [&](const Dims& t) { total += at(y, {t[0], t[1], i[1]}) * padded(t[0], t[1] + i[0], i[1]); });
      return total;
    }));
  }
}

class Adapters : public OpsTest {
 protected:
  ops::FrozenLayerBackward random_layer(const Tensor& x, bool has_adapter, bool has_own_input) {
    const Index rows = x.sizes[0], inputs = x.sizes[1], outputs = up_to(120), rank = up_to(21);
    ops::FrozenLayer layer{random({outputs, inputs}), random({outputs}), {}, unwritten_anyhow({rows, outputs})};
    std::optional<ops::LoraGradients> gradients;
    if (has_adapter) {
      const ops::Optional dropped = has_own_input ? random_anyhow(x.sizes) : ops::Optional();
      layer.lora = {dropped, random_anyhow({rank, inputs}), random_anyhow({outputs, rank}), 0.5F,
                    unwritten({rows, rank})};
      gradients = {dropped ? unwritten(x.sizes) : ops::Optional(), unwritten_anyhow({rank, inputs}),
                   unwritten_anyhow({outputs, rank})};
    }
    return {layer, random_anyhow({rows, outputs}), gradients};
  }
};

// The middle layer has no adapter, and the last one's has an input of its own.
TEST_F(Adapters, OnOneInputOfAnySizesAndStrides) {
  const auto product = [&](const Tensor& a, const Tensor& b) {
    const Tensor c = unwritten({a.sizes[0], b.sizes[1]});
    ops::matmul(context(), a, b, c);
    return c;
  };
  const auto is = [](const Tensor& got, const Tensor& expected, double scale = 1) {
    return matches(got, [&](const Dims& i) { return scale * at(expected, i); }, 1e-5);
  };
  for (int trial = 0; trial < 8; ++trial) {
    const Index rows = up_to(trial == 0 ? 150 : 20), inputs = trial == 1 ? 700 : up_to(120);
    const Tensor x = random_anyhow({rows, inputs}), dx = unwritten_anyhow(x.sizes);
    std::vector<ops::FrozenLayer> layers;
    std::vector<ops::FrozenLayerBackward> backward;
    for (int number = 0; number < 3; ++number) {
      backward.push_back(random_layer(x, /*has_adapter=*/number != 1, /*has_own_input=*/number == 2));
      layers.push_back(backward.back().layer);
    }
    ops::frozen_layers(context(), x, layers);
    ops::frozen_layers_backward(context(), {x, dx}, backward);

    const Tensor expected_dx = product(backward[0].dout, layers[0].weight.values);
    for (int number = 0; number < 3; ++number) {
      const auto& [layer, dout, gradients] = backward[number];
      const Tensor y = unwritten(dout.sizes);
      ops::linear(context(), x, layer.weight.values, layer.bias, y);
      if (number > 0) ops::add(context(), expected_dx, product(dout, layer.weight.values), 1, expected_dx);
      if (layer.lora) {
        const ops::Lora& lora = *layer.lora;
        const Tensor input = lora.dropped.value_or(x), hidden = product(input, lora.down.transposed());
        const Tensor dhidden = product(dout, lora.up), through_adapter = product(dhidden, lora.down);
        ops::add(context(), y, product(hidden, lora.up.transposed()), lora.scale, y);
        if (!lora.dropped) ops::add(context(), expected_dx, through_adapter, lora.scale, expected_dx);
        ASSERT_TRUE(!lora.dropped || is(*gradients->dropped, through_adapter, lora.scale));
        ASSERT_TRUE(is(gradients->down, product(dhidden.transposed(), input), lora.scale));
        ASSERT_TRUE(is(gradients->up, product(dout.transposed(), hidden), lora.scale));
      }
      ASSERT_TRUE(is(*layer.out, y));
    }
    ASSERT_TRUE(is(dx, expected_dx));
  }
}

class CpuKernels : public OpsTest {
 protected:
  void SetUp() override {
    if (!target_traits(context()).has_cpu_kernels) GTEST_SKIP();
  }
};

TEST_F(CpuKernels, QuantisedProductsAreThoseOfTheRoundedWeight) {
  for (int trial = 0; trial < 20; ++trial) {
    const Index rows = up_to(20), inputs = up_to(100), outputs = up_to(40), bytes = trial % 2 == 0 ? 18 : 34;
    std::vector<std::uint8_t> memory(outputs * ceil_div(inputs, 32) * bytes);
    const Tensor blocks = Tensor::dense(memory.data(), {outputs, ceil_div(inputs, 32), bytes}, uint8);
    const Tensor weight = random_anyhow({outputs, inputs}), rounded = unwritten_anyhow(weight.sizes);
    ops::quantize(context(), weight, blocks);
    ops::dequantize(context(), blocks, rounded);
    ASSERT_TRUE(matches(rounded, [&](const Dims& i) { return at(weight, i); }, bytes == 18 ? 0.08 : 0.006));

    const Tensor x = random_anyhow({rows, inputs}), y = unwritten_anyhow({rows, outputs}), dx = unwritten(x.sizes);
    const Tensor expected_y = unwritten(y.sizes), expected_dx = unwritten(x.sizes);
    ops::frozen_linear(context(), x, blocks, {}, y);
    ops::frozen_linear_backward(context(), y, blocks, dx);
    ops::matmul(context(), x, rounded.transposed(), expected_y);
    ops::matmul(context(), y, rounded, expected_dx);
    ASSERT_TRUE(matches(y, [&](const Dims& i) { return at(expected_y, i); }));
    ASSERT_TRUE(matches(dx, [&](const Dims& i) { return at(expected_dx, i); }));
  }
}

// Blocks of K and jobs' columns start in the middle of the weight's blocks.
TEST_F(CpuKernels, AQuantisedProductHasTheBitsOfADenseOneAndFillsManyCores) {
  const Index rows = 110, inputs = 1085, outputs = 1090;
  for (const Index bytes : {18, 34}) {
    std::vector<std::uint8_t> memory(outputs * ceil_div(inputs, 32) * bytes);
    const Tensor blocks = Tensor::dense(memory.data(), {outputs, ceil_div(inputs, 32), bytes}, uint8);
    const Tensor x = random({rows, inputs}), bias = random({outputs}), rounded = random({outputs, inputs});
    ops::quantize(context(), rounded, blocks);
    ops::dequantize(context(), blocks, rounded);
    const auto both_passes = [&](const Context& context, const Tensor& weight) {
      const Tensor y = unwritten({rows, outputs}), dx = unwritten(x.sizes);
      ops::frozen_linear(context, x, weight, bias, y);
      ops::frozen_linear_backward(context, y, weight, dx);
      return values({y, dx});
    };
    EXPECT_TRUE(both_passes(context(), blocks) == both_passes(context(), rounded));
    expect_same_bits_on_64_threads([&](const Context& context) { return both_passes(context, blocks); });
  }
}

// From a state of zeros, the first token gives beta (q . k) v.
TEST_F(CpuKernels, TheDeltaRulesFirstToken) {
  const Dims tokens{2, 1, 3}, keys = tokens + Dims{21}, each_value = tokens + Dims{37}, states{2, 3, 21, 37};
  const ops::DeltaRule rule{random_anyhow(keys), random(keys), random(tokens),
                            random(tokens),      {},           unwritten(each_value)};
  const Tensor value = random(each_value), out = unwritten_anyhow(each_value), dout = random(each_value);
  const ops::DeltaRuleGradients gradients{unwritten(keys), unwritten(keys), unwritten(each_value), unwritten(states)};
  const auto dot = [](const Tensor& a, const Tensor& b, const Dims& i) {
    double total = 0;
    for (Index j = 0; j < a.sizes[3]; ++j) total += at(a, {i[0], 0, i[2], j}) * at(b, {i[0], 0, i[2], j});
    return total;
  };
  const auto beta = [&](const Dims& i) { return at(rule.beta, i.without_last(1)); };
  ops::delta_rule(context(), rule, value, out, unwritten(states));
  ops::delta_rule_backward(context(), rule, dout, {}, gradients);
  EXPECT_TRUE(matches(out, [&](const Dims& i) { return beta(i) * dot(rule.query, rule.key, i) * at(value, i); }));
  EXPECT_TRUE(matches(gradients.query, [&](const Dims& i) { return beta(i) * dot(value, dout, i) * at(rule.key, i); }));
  EXPECT_TRUE(matches(gradients.key, [&](const Dims& i) { return beta(i) * dot(value, dout, i) * at(rule.query, i); }));
}

}  // namespace
}  // namespace imbrex::test
