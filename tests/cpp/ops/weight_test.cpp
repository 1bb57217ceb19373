// A layer's weight in a narrow format: kept packed between calls, and fed by the operator before it.
#include "imbrex/plan.h"
#include "imbrex/resident_weights.h"
#include "support.h"

namespace imbrex::test {
namespace {

using plan::View;

constexpr Index tokens = 150, features = 288, outputs = 160, rank = 4;

class Weights : public OpsTest {
 protected:
  void SetUp() override {
    if (!target_traits(context()).has_cpu_kernels) GTEST_SKIP();
  }

  Context narrow(Precision precision, WeightCache* cache = nullptr) {
    Context narrow = context();
    narrow.precision = precision;
    narrow.forces_int8 = true;
    narrow.weight_cache = cache;
    return narrow;
  }

  Tensor in_type(DType type, const Tensor& tensor) {
    Tensor converted = unwritten(tensor.sizes);
    converted.dtype = type;
    ops::copy(context(), tensor, converted);
    return converted;
  }

  Tensor linear(const Context& context, const Tensor& x, const Tensor& weight) {
    const Tensor y = unwritten({x.sizes[0], weight.sizes[0]});
    ops::linear(context, x, weight, {}, y);
    return y;
  }
};

TEST_F(Weights, AreKeptInEveryFormatAndNeverGoStale) {
  for (const Precision precision : {Precision::high, Precision::int8}) {
    for (const DType type : {float32, bfloat16}) {
      ResidentWeights cache(0.25, [] { return Index{1} << 30; });
      const Tensor x = in_type(type, random({tokens, features})), weight = random({outputs, features});
      const Tensor exact = linear(context(), x, weight), fresh = linear(narrow(precision), x, weight);
      const double allowed = precision == Precision::int8 ? 1.2e-2 : type == bfloat16 ? 2e-3 : 2e-4;
      EXPECT_TRUE(matches(fresh, [&](const Dims& index) { return at(exact, index); }, allowed));
      for (int call = 0; call < 3; ++call)
        EXPECT_EQ(values({linear(narrow(precision, &cache), x, weight)}), values({fresh}));
      EXPECT_EQ(cache.statistics().found, values({fresh}) != values({exact}) ? 1 : 0);
      at(weight, {1, 1}) += 1;
      EXPECT_EQ(values({linear(narrow(precision, &cache), x, weight)}), values({linear(narrow(precision), x, weight)}));
    }
  }
}

TEST_F(Weights, StayWithinTheirShareOfTheFreeMemory) {
  constexpr Index free_bytes = 400 << 10;
  ResidentWeights cache(0.25, [] { return free_bytes; });
  const Tensor x = random({4, features});
  const std::vector<Tensor> weights{random({outputs, features}), random({outputs, features}),
                                    random({outputs, features})};
  for (int step = 0; step < 4; ++step) {
    for (const Tensor& weight : weights) linear(narrow(Precision::int8, &cache), x, weight);
  }
  const ResidentWeights::Statistics statistics = cache.statistics();
  EXPECT_LE(statistics.bytes, (free_bytes + statistics.bytes) / 4);
  EXPECT_GT(statistics.published, 0);
  EXPECT_EQ(statistics.found, 2 * statistics.published);  // No weight has displaced another.
}

TEST_F(Weights, KeepOnlyTheirRecipeIfTheyAreQuantisedAndRoomIsShort) {
  ResidentWeights cache(0.25, [] { return Index{400} << 10; });
  const Tensor x = random({tokens, features}), weight = random({outputs, features});
  const Tensor blocks = Tensor::dense(unwritten(weight.sizes).data, {outputs, features / 32, 18}, uint8);
  const auto product = [&](WeightCache* used) {
    const Tensor y = unwritten({tokens, outputs});
    ops::frozen_linear(narrow(Precision::int8, used), x, blocks, {}, y);
    return values({y});
  };
  for (Index row = 0; row < outputs; ++row) at(weight, {row, 9}) = 0;
  for (int version = 0; version < 2; ++version) {
    at(weight, {1, 1}) += 3;
    ops::quantize(context(), weight, blocks);
    for (int call = 0; call < 3; ++call) EXPECT_EQ(product(&cache), product(nullptr));
  }
  EXPECT_GE(cache.statistics().found, 3);
  EXPECT_LT(cache.statistics().bytes, outputs * features / 8);
}

// Adds a step of each kind that can run inside a matmul, and returns its result.
View add_producer(plan::Plan& plan, const std::string& name, const View& x, bool is_returned) {
  const View out = is_returned ? plan.output(x.dtype, x.sizes) : plan.temporary(x.dtype, x.sizes);
  plan::NamedArguments arguments{{"input", x}, {"out", out}};
  if (name == "activate") {
    arguments.insert(arguments.end(), {{"function", "silu"}, {"gain", x}});
  } else {
    arguments.insert(arguments.end(), {{"shape", plan::Sizes{features}}, {"epsilon", 1e-5}, {"centred", true}});
    for (const char* statistic : {"mean", "rstd"}) arguments.emplace_back(statistic, plan.output(float32, {tokens}));
  }
  if (name == "add_norm")
    arguments.insert(arguments.end(), {{"p", 0.0}, {"residual", x}, {"total", plan.output(x.dtype, x.sizes)}});
  plan.step(name, arguments);
  return out;
}

// Two layers read the producer's result, and the first has an adapter.
plan::Plan fed_layers(const std::string& producer, DType type, Precision precision, bool is_returned) {
  using Views = std::vector<plan::Argument>;
  plan::Plan plan;
  const View x = plan.input_tensor(type, {tokens, features});
  const Views weights{plan.input_tensor(float32, {outputs, features}), plan.input_tensor(float32, {outputs, features})};
  const View down = plan.input_tensor(float32, {rank, features}), up = plan.input_tensor(float32, {outputs, rank});
  const View input = add_producer(plan, producer, x, is_returned);
  plan.step("frozen_layers",
            {{"input", input},
             {"weights", weights},
             {"downs", Views{down, {}}},
             {"ups", Views{up, {}}},
             {"scales", Views{0.5, 1.0}},
             {"hiddens", Views{plan.output(float32, {tokens, rank}), {}}},
             {"outs", Views{plan.output(type, {tokens, outputs}), plan.output(type, {tokens, outputs})}}},
            precision);
  return plan;
}

class WatchedHost : public plan::WorkspaceHost {
 public:
  using WorkspaceHost::WorkspaceHost;

  void* allocate_arena(Index bytes) override {
    arena_ = static_cast<unsigned char*>(WorkspaceHost::allocate_arena(bytes));
    bytes_ = bytes;
    return arena_;
  }

  // The workspace hands out bytes of 0xff.
  bool left_much_unwritten() const { return std::count(arena_, arena_ + bytes_, 0xff) > bytes_ / 3; }

 private:
  unsigned char* arena_ = nullptr;
  Index bytes_ = 0;
};

class FedWeights : public Weights {
 protected:
  // Each kind of trouble makes the matmul of the second weight read its input in another way.
  plan::Inputs inputs_with(const std::string& trouble, DType type) {
    const Tensor x = random({tokens, features}), second = random({outputs, features});
    for (Index row = 0; trouble == "outliers" && row < tokens; ++row) at(x, {row, 7}) = 40;
    for (Index k = 0; trouble == "outliers" && k < features; ++k) at(x, {33, k}) *= 100;
    for (Index row = 0; trouble == "uneven steps" && row < outputs; ++row) at(second, {row, 9}) /= 100;
    if (trouble == "uneven line") at(second, {5, 9}) = 200;
    if (trouble == "huge weight") at(second, {5, 9}) = 1e30F;
    return {in_type(type, x), random({outputs, features}), second, random({rank, features}), random({outputs, rank})};
  }

  struct Outcome {
    std::vector<std::vector<float>> results;
    bool left_much_unwritten;
  };

  // A run that reports its steps takes them one by one.
  Outcome run(const plan::Plan& plan, const plan::Inputs& inputs, bool reports) {
    std::vector<plan::StepReport> report;
    WatchedHost host(context());
    std::vector<std::vector<float>> results;
    for (const Tensor& output : plan.run(narrow(Precision::int8), inputs, host, reports ? &report : nullptr))
      results.push_back(values({in_type(float32, output)}));
    return {results, host.left_much_unwritten()};
  }
};

TEST_F(FedWeights, GiveTheSameBitsWhenTheProducerRunsInsideTheMatmul) {
  const char* const producers[] = {"activate", "norm", "add_norm"};
  int number = 0;
  for (const Precision precision : {Precision::high, Precision::int8}) {
    for (const char* trouble : {"none", "outliers", "uneven steps", "uneven line", "huge weight"}) {
      const DType type = ++number % 2 == 0 ? bfloat16 : float32;
      const plan::Plan plan = fed_layers(producers[number % 3], type, precision, /*is_returned=*/number % 4 == 3);
      const plan::Inputs inputs = inputs_with(trouble, type);
      EXPECT_TRUE(run(plan, inputs, false).results == run(plan, inputs, true).results) << number << ", " << trouble;
    }
  }
}

TEST_F(FedWeights, NeverStoreAResultThatOnlyTheMatmulReads) {
  const plan::Plan plan = fed_layers("activate", float32, Precision::int8, /*is_returned=*/false);
  const plan::Inputs inputs = inputs_with("none", float32);
  EXPECT_TRUE(run(plan, inputs, /*reports=*/false).left_much_unwritten);
  EXPECT_FALSE(run(plan, inputs, /*reports=*/true).left_much_unwritten);
}

}  // namespace
}  // namespace imbrex::test
