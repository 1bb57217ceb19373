// Linear layers on the few rows of decoding.
#include "imbrex/resident_weights.h"
#include "support.h"

namespace imbrex::test {
namespace {

class FewRows : public OpsTest {
 protected:
  void SetUp() override {
    if (!target_traits(context()).has_cpu_kernels) GTEST_SKIP();
  }

  void TearDown() override {
    ResidentWeights::set_period(0);
    OpsTest::TearDown();
  }

  static Context in_int8(Context context, WeightCache* cache = nullptr) {
    context.precision = Precision::int8;
    context.forces_int8 = true;
    context.weight_cache = cache;
    return context;
  }

  std::vector<float> linear(const Context& context, const Tensor& x, const Tensor& weight) {
    const Tensor y = unwritten({x.sizes[0], weight.sizes[0]});
    ops::frozen_linear(context, x, weight, {}, y);
    return values({y});
  }

  Tensor quantized(const Tensor& weight, int bits) {
    const Dims sizes{weight.sizes[0], ceil_div(weight.sizes[1], 32), 4 * bits + 2};
    const Tensor blocks = Tensor::dense(unwritten({ceil_div(sizes.product(), 4)}).data, sizes, uint8);
    ops::quantize(context(), weight, blocks);
    ops::dequantize(context(), blocks, weight);
    return blocks;
  }

  ResidentWeights cache{0.25, [] { return Index{1} << 30; }};
};

TEST_F(FewRows, TakeAnySizesAndStrides) {
  for (int trial = 0; trial < 48; ++trial) {
    // The error of int8 is near its mean only over many results.
    const Index rows = up_to(16), features = up_to(130), outputs = up_to(60) + (trial % 2 == 0 ? 0 : 40);
    const Tensor x = random_anyhow({rows, features}), weight = random_anyhow({outputs, features});
    const Tensor stored = trial % 3 == 0 ? weight : quantized(weight, trial % 3 * 4), bias = random_anyhow({outputs});
    const Tensor y = unwritten_anyhow({rows, outputs});
    ops::frozen_linear(trial % 2 == 0 ? context() : in_int8(context()), x, stored, bias, y);
    const auto exact = [&](const Dims& index) {
      double sum = at(bias, {index[1]});
      for (Index k = 0; k < features; ++k) sum += double{at(x, {index[0], k})} * at(weight, {index[1], k});
      return sum;
    };
    EXPECT_TRUE(matches(y, exact, trial % 2 == 0 ? 2e-6 : 1.5e-2)) << rows << " x " << features << " x " << outputs;
  }
}

TEST_F(FewRows, ShareOneParallelRegionAndKeepTheirBits) {
  const Tensor x = random({1, 320});
  std::vector<ops::Projection> layers;
  for (const Index outputs : {300, 70, 101}) layers.push_back({random({outputs, 320}), {}, unwritten({1, outputs})});
  for (const Context& each : {context(), in_int8(context())}) {
    regions = 0;
    ops::projections(each, x, layers);
    EXPECT_EQ(regions, 1);
    for (const ops::Projection& layer : layers) EXPECT_EQ(values({layer.out}), linear(each, x, layer.weight));
  }
}

TEST_F(FewRows, FillManyCores) {
  const Tensor x = random({3, 256}), weight = random({1030, 256}), by_inputs = random({256, 1030}).transposed();
  for (const Tensor& stored : {weight, by_inputs, quantized(random({1030, 256}), 4)}) {
    expect_same_bits_on_64_threads([&](const Context& threads) { return linear(threads, x, stored); });
    expect_same_bits_on_64_threads([&](const Context& threads) { return linear(in_int8(threads), x, stored); });
  }
}

TEST_F(FewRows, KeepAWeightAndCheckItAtEveryUseOutsideAPeriod) {
  const Tensor x = random({2, 96}), weight = random({400, 96});
  for (const Index changed : {0, 120, 230, 399}) {
    at(weight, {changed, 50}) += 1;
    const std::vector<float> fresh = linear(in_int8(context()), x, weight);
    for (int call = 0; call < 3; ++call) EXPECT_EQ(linear(in_int8(context(), &cache), x, weight), fresh);
  }
  EXPECT_EQ(cache.statistics().published, 4);
}

TEST_F(FewRows, TakeOneChecksumInAPeriodForAllTheFormsOfAWeight) {
  const Tensor token = random({1, 96}), prompt = random({60, 96}), weight = random({80, 96});
  const Context kept = in_int8(context(), &cache);
  const auto is_current = [&](const Tensor& x) {
    return linear(kept, x, weight) == linear(in_int8(context()), x, weight);
  };
  ResidentWeights::set_period(1);
  for (const Tensor& x : {prompt, prompt, token, token}) EXPECT_TRUE(is_current(x));

  at(weight, {0, 0}) += 1;
  ResidentWeights::set_period(2);
  EXPECT_TRUE(is_current(prompt));
  EXPECT_TRUE(is_current(token));

  // This breaks the period's promise, and so shows that the token relies on the prompt's checksum.
  ResidentWeights::set_period(3);
  EXPECT_TRUE(is_current(prompt));
  at(weight, {0, 0}) += 1;
  EXPECT_FALSE(is_current(token));

  randomised(weight);
  EXPECT_TRUE(is_current(token));
  EXPECT_TRUE(is_current(prompt));
}

TEST_F(FewRows, DoNotOutlastThePromptsFormOfAWeight) {
  const Tensor token = random({1, 64}), prompt = random({40, 64}), weight = random({16, 64});
  const Context kept = in_int8(on_threads(1), &cache);
  ResidentWeights::set_period(4);
  for (int sequence = 0; sequence < 3; ++sequence) {
    linear(kept, prompt, weight);
    for (int call = 0; call < 1500; ++call) linear(kept, token, weight);
  }
  EXPECT_EQ(cache.statistics().published, 2);
}

}  // namespace
}  // namespace imbrex::test
