// Plans: their results, their arena, what they match, and what they refuse.
#include "imbrex/plan.h"

#include <functional>

#include "runtime/model.h"
#include "support.h"

namespace imbrex::test {
namespace {

using plan::Buffer;
using plan::Inputs;
using plan::Plan;
using plan::Relation;
using plan::Size;
using plan::View;
using plan::WorkspaceHost;

// The fixture's workspace is full of NaN, and so are the arena and the outputs of a WorkspaceHost.
using Plans = OpsTest;

testing::AssertionResult refuses(const std::function<void()>& action, const std::string& expected) {
  try {
    action();
  } catch (const ArgumentError& error) {
    if (std::string(error.what()).find(expected) != std::string::npos) return testing::AssertionSuccess();
    return testing::AssertionFailure() << "the message is: " << error.what();
  }
  return testing::AssertionFailure() << "nothing was thrown";
}

// A tensor that is good only for matching.
Tensor outline(const Dims& sizes, DType dtype = float32) { return Tensor::dense(nullptr, sizes, dtype); }

constexpr Index width = 32, head_size = 16, heads = width / head_size;

template <class Whole>
Whole heads_of(const Whole& all, Index part) {
  return all.narrowed(2, part * width, width).split(2, head_size).moved(2, 1);
}

// y = x + gelu(attention(linear(norm(x)))), and the gradients of the linear layer, with y standing for its own
// gradient.
Plan block_plan(Precision precision) {
  Plan plan;
  const Size batch = plan.variable(), length = plan.variable();
  const View x = plan.input_tensor(float32, {batch, length, width});
  const View weight = plan.input_tensor(float32, {3 * width, width}), bias = plan.input_tensor(float32, {3 * width});
  const View y = plan.output(float32, x.sizes), dweight = plan.output(float32, weight.sizes, {1, 3 * width}, true);
  const auto tokens = [&](Index features) { return plan.temporary(float32, {batch, length, features}); };
  const View normed = tokens(width), qkv = tokens(3 * width), mixed = tokens(width), activated = tokens(width);
  const View dqkv = tokens(3 * width);
  plan.step("norm", {{"input", x},
                     {"shape", plan::Sizes{width}},
                     {"epsilon", 1e-5},
                     {"centred", true},
                     {"mean", plan.temporary(float32, {batch, length})},
                     {"rstd", plan.temporary(float32, {batch, length})},
                     {"out", normed}});
  plan.step("linear", {{"input", normed}, {"weight", weight}, {"bias", bias}, {"out", qkv}}, precision);
  plan::NamedArguments attention{{"query", heads_of(qkv, 0)},
                                 {"key", heads_of(qkv, 1)},
                                 {"value", heads_of(qkv, 2)},
                                 {"scale", 0.25},
                                 {"causal", true},
                                 {"grouped", false},
                                 {"p", 0.0},
                                 {"out", heads_of(mixed, 0)},
                                 {"statistics", plan.temporary(float32, {batch, heads, 2, length})}};
  plan.step("attention", attention);
  plan.step("activate", {{"function", "gelu"}, {"input", mixed}, {"out", activated}});
  plan.step("add", {{"input", x}, {"other", activated}, {"alpha", 1}, {"out", y}});
  attention.insert(attention.end(), {{"dout", heads_of(y, 0)},
                                     {"dquery", heads_of(dqkv, 0)},
                                     {"dkey", heads_of(dqkv, 1)},
                                     {"dvalue", heads_of(dqkv, 2)}});
  plan.step("attention_backward", attention);
  plan.step("linear_backward", {{"dout", dqkv}, {"input", normed}, {"dweight", dweight}}, precision);
  return plan;
}

TEST_F(Plans, GiveTheBitsOfTheSameOperatorsCalledOneByOne) {
  const Tensor weight = random({3 * width, width}), bias = random({3 * width});
  for (const Precision precision : {Precision::highest, Precision::high}) {
    const Plan plan = block_plan(precision);
    Context in_products = context();
    in_products.precision = precision;
    for (const Dims& tokens : {Dims{2, 17}, Dims{1, 1}, Dims{3, 40}, Dims{2, 17}}) {
      const auto room = [&](Index features) { return unwritten(tokens + Dims{features}); };
      const Tensor x = randomised(room(width)), normed = room(width), qkv = room(3 * width), mixed = room(width);
      const Tensor activated = room(width), y = room(width), dqkv = room(3 * width);
      const Tensor statistics = unwritten({tokens[0], heads, 2, tokens[1]});
      const Tensor dweight = unwritten({width, 3 * width}).transposed();
      const ops::Attention attention{heads_of(qkv, 0), heads_of(qkv, 1), heads_of(qkv, 2), {}, 0.25F, true};
      ops::norm(context(), {x, {width}, {}, {}, 1e-5F, true, unwritten(tokens), unwritten(tokens)}, normed);
      ops::linear(in_products, normed, weight, bias, qkv);
      ops::attention(context(), attention, heads_of(mixed, 0), statistics);
      ops::activate(context(), {ops::Activation::gelu, mixed}, activated);
      ops::add(context(), x, activated, 1, y);
      ops::attention_backward(context(), attention, heads_of(mixed, 0), statistics, heads_of(y, 0),
                              {heads_of(dqkv, 0), heads_of(dqkv, 1), heads_of(dqkv, 2), {}});
      ops::linear_backward(in_products, dqkv, normed, {}, {{}, dweight, {}});

      WorkspaceHost host(context());
      const std::vector<Tensor> outputs = plan.run(context(), {x, weight, bias}, host);
      EXPECT_TRUE(values({outputs[0], outputs[1]}) == values({y, dweight})) << tokens[0] << " x " << tokens[1];
    }
  }
}

TEST_F(Plans, RunOnEmptyTensors) {
  Plan plan;
  const View x = plan.input_tensor(float32, {plan.variable(), 4}), copied = plan.temporary(float32, x.sizes);
  plan.step("copy", {{"input", x}, {"out", copied}});
  plan.step("sum", {{"input", copied.narrowed(1, 2, 2)}, {"out", plan.output(float32, {2})}});
  EXPECT_EQ(plan.match({outline({0, 4})})->arena_bytes(), 0);
  WorkspaceHost host(context());
  EXPECT_EQ(values({plan.run(context(), {outline({0, 4})}, host)[0]}), (std::vector<float>{0, 0}));
}

TEST_F(Plans, NeverOverlapTemporariesThatLiveAtOnce) {
  struct Use {
    Buffer buffer;
    Size bytes;
    Index first_step, last_step;
  };
  constexpr Index steps = 30, temporaries = 40;
  for (int trial = 0; trial < 100; ++trial) {
    Plan plan;
    const Size scale = plan.variable();
    plan.input_number(scale);
    std::vector<Use> uses;
    std::vector<std::vector<plan::Argument>> arguments(steps);
    for (Index i = 0; i < temporaries; ++i) {
      const Size bytes = up_to(3) == 1 ? Size(up_to(5000)) : up_to(300) * scale;
      const View view = plan.temporary(uint8, {bytes});
      const Index first = up_to(steps) - 1, last = std::min(first + up_to(10) - 1, steps - 1);
      arguments[first].emplace_back(view);
      arguments[last].emplace_back(std::vector<View>{view});
      uses.push_back({view.buffer, bytes, first, last});
    }
    plan.temporary(Index{1} << 40);  // No step uses it.
    for (const auto& of_step : arguments) plan.foreign_step("touch", of_step);

    for (const Index value : {up_to(4), up_to(100)}) {
      const auto layout = plan.match({value});
      Index sum = 0;
      for (const Use& use : uses) {
        const Index start = layout->offset_in_arena(use.buffer), end = start + layout->value(use.bytes);
        sum += end - start;
        ASSERT_TRUE(start % 64 == 0 && start >= 0 && end <= layout->arena_bytes());
        for (const Use& other : uses) {
          if (&other == &use || other.last_step < use.first_step || use.last_step < other.first_step) continue;
          const Index other_start = layout->offset_in_arena(other.buffer);
          ASSERT_TRUE(end <= other_start || other_start + layout->value(other.bytes) <= start) << trial;
        }
      }
      ASSERT_LT(layout->arena_bytes(), sum * 3 / 4) << trial;
    }
  }
}

TEST_F(Plans, NeedOnlyTwoBuffersForAChain) {
  Plan plan;
  View last = plan.input_tensor(float32, {256});
  for (int step = 0; step < 10; ++step) {
    const View next = plan.temporary(float32, {256});
    plan.step("copy", {{"input", std::exchange(last, next)}, {"out", next}});
  }
  EXPECT_EQ(plan.match({outline({256})})->arena_bytes(), 2 * 1024);
}

TEST_F(Plans, EvaluateSizesAsPythonDoes) {
  Plan plan;
  const Size a = plan.variable(), b = plan.variable();
  const auto results = [&](Index first, Index second) {
    std::vector<Index> all;
    for (const Size& size : {a / b, a % b, a - 2 * (3 * b), max(a, b), min(a, b)})
      all.push_back(size.value({first, second}));
    return all;
  };
  EXPECT_EQ(results(7, 2), (std::vector<Index>{3, 1, -5, 7, 2}));
  EXPECT_EQ(results(-7, 2), (std::vector<Index>{-4, 1, -19, 2, -7}));
  EXPECT_EQ(results(7, -2), (std::vector<Index>{-4, -1, 19, 7, -2}));
  EXPECT_EQ(results(-6, -2), (std::vector<Index>{3, 0, 6, -2, -6}));
  EXPECT_TRUE(refuses([&] { results(1, 0); }, "divided by zero"));
  EXPECT_TRUE(refuses([&] { (a / b).value({std::numeric_limits<Index>::min(), -1}); }, "overflows"));
  EXPECT_EQ((((a + 1) * (b - 2)) / (2 * a) + max(a % 3, b * 1 + 0)).text(),
            "(s0 + 1)*(s1 - 2)//(2*s0) + max(s0%3, s1)");
}

TEST_F(Plans, MatchOnlyTheInputsThatTheyDeclare) {
  Plan plan;
  const Size rows = plan.variable(), stride = plan.variable();
  plan.input_number(2 * rows);
  plan.input_tensor(float32, {rows, 4}, {stride, 1});
  plan.input_tensor(int64, {rows});
  plan.input_as_given();
  plan.input_ignored();
  const Inputs good{Index{6}, outline({3, 10}).narrowed(1, 0, 4), outline({3}, int64), outline({5}, uint8), {}};
  const auto layout = plan.match(good);
  ASSERT_TRUE(layout);
  EXPECT_EQ(layout->variables(), (std::vector<Index>{3, 10}));
  EXPECT_EQ(plan.match(good), layout);

  const auto matches_with = [&](std::size_t place, const ops::Value& value) {
    Inputs inputs = good;
    inputs[place] = value;
    return plan.match(inputs) != nullptr;
  };
  EXPECT_FALSE(matches_with(0, Index{5}));
  EXPECT_FALSE(matches_with(0, outline({})));
  EXPECT_FALSE(matches_with(1, outline({3, 4}, bfloat16)));
  EXPECT_FALSE(matches_with(1, outline({3, 5})));
  EXPECT_FALSE(matches_with(1, outline({3, 4, 1})));
  EXPECT_FALSE(matches_with(1, outline({4, 3}).transposed()));
  EXPECT_FALSE(matches_with(2, outline({4}, int64)));
  EXPECT_FALSE(matches_with(3, Index{1}));
  EXPECT_TRUE(matches_with(3, outline({2, 2})));
  EXPECT_TRUE(matches_with(4, outline({7})));
  EXPECT_FALSE(plan.match({good.begin(), good.end() - 1}));
  EXPECT_TRUE(plan.match({Index{2}, outline({1, 4}), outline({}, int64).unsqueezed(0), outline({}), {}}));
}

TEST_F(Plans, KeepTwoLayoutsThatTakeTurns) {
  Plan plan;
  const Size length = plan.variable();
  const View x = plan.input_tensor(float32, {length}), doubled = plan.temporary(float32, {length});
  plan.step("add", {{"input", x}, {"other", x}, {"alpha", 1.0}, {"out", doubled}});
  plan.step("copy", {{"input", doubled.narrowed(0, 1, length - 1)}, {"out", plan.output(float32, {length - 1})}});
  const auto sliding = plan.match({outline({4})}), full = plan.match({outline({9})});
  for (const Index size : {4, 9, 4, 4, 9}) {
    const Tensor input = random({size});
    EXPECT_EQ(plan.match({input}), size == 4 ? sliding : full);
    WorkspaceHost host(context());
    const Tensor out = plan.run(context(), {input}, host)[0];
    EXPECT_TRUE(matches(out, [&](const Dims& index) { return 2.0 * at(input, {index[0] + 1}); }));
  }
}

TEST_F(Plans, MatchOnlyWhereTheirRequirementsHold) {
  Plan plan;
  const Size n = plan.variable();
  plan.input_number(n);
  plan.require(0, Relation::at_most, n);
  plan.require(n, Relation::less, 12);
  plan.require(n, Relation::unequal, 3);
  plan.require(12 % n, Relation::equal, 0);
  std::vector<Index> matched;
  for (Index value = -3; value < 14; ++value) {
    if (plan.match({value})) matched.push_back(value);
  }
  EXPECT_EQ(matched, (std::vector<Index>{1, 2, 4, 6}));
}

TEST_F(Plans, PrintALineForEachPart) {
  Plan plan;
  const Size n = plan.variable("n");
  const View x = plan.input_tensor(float32, {n, 8}), weight = plan.input_as_given();
  plan.input_number(n + 1);
  plan.input_ignored();
  plan.require(2, Relation::at_most, n);
  const View hidden = plan.temporary(bfloat16, {n, 6}), y = plan.output(float32, {n, 2}, {1, n}, true);
  plan.temporary(4 * n);
  plan.step("linear", {{"out", hidden}, {"weight", weight}, {"input", x}}, Precision::high);
  plan.step("activate", {{"function", "silu"}, {"input", hidden.narrowed(1, 4, 2)}, {"out", y}});
  plan.keep_input(x, {weight}, Precision::int8);
  plan.foreign_step("sort", {y, n / 2, 0.5, true, {}});
  EXPECT_EQ(plan.step_count(), 4U);
  EXPECT_EQ(plan.text(),
            "input in0:float32[n, 8]\n"
            "input in1, as given\n"
            "input in2 = n + 1\n"
            "input in3, ignored\n"
            "require 2 <= n\n"
            "output out0:float32[n, 2]/[1, n], gradient\n"
            "output out1, kept\n"
            "temporary t0, 12*n bytes, steps 0 to 1\n"
            "temporary t1, 4*n bytes, unused\n"
            "step 0: linear(input=in0:float32[n, 8], weight=in1) at high -> out=t0:bfloat16[n, 6]\n"
            "step 1: activate(function=silu, input=t0+8:bfloat16[n, 2]/[6, 1]) -> out=out0:float32[n, 2]/[1, n]\n"
            "step 2: keep_input(in0:float32[n, 8], in1) at int8 -> out1\n"
            "step 3: foreign sort(out0:float32[n, 2]/[1, n], n//2, 0.5, true, none)\n");
}

TEST_F(Plans, ReportEachStep) {
  const Plan plan = block_plan(Precision::highest);
  const bool is_modelled = target_traits(context()).is_modelled;
  const double start = is_modelled ? modelled_seconds() : 0;
  WorkspaceHost host(context());
  std::vector<plan::StepReport> report;
  plan.run(context(), {random({2, 9, width}), random({3 * width, width}), random({3 * width})}, host, &report);
  ASSERT_EQ(report.size(), plan.step_count());
  double total = 0;
  for (const plan::StepReport& step : report) {
    EXPECT_GT(step.seconds, 0);
    total += step.seconds;
  }
  if (is_modelled) {
    EXPECT_NEAR(total, modelled_seconds() - start, 1e-9);
  }
}

TEST_F(Plans, KeepACopyOfAnInputThatIsNotRounded) {
  Plan plan;
  const View x = plan.input_as_given(), weight = plan.input_as_given();
  const View kept = plan.keep_input(x, {weight}, Precision::highest);
  plan.step("copy", {{"input", kept}, {"out", plan.output(float32, {5, 7})}});
  const Tensor input = random({7, 5}).transposed();
  WorkspaceHost host(context());
  const std::vector<Tensor> outputs = plan.run(context(), {input, random({3, 7})}, host);
  EXPECT_TRUE(outputs[0].strides == (Dims{7, 1}));
  EXPECT_EQ(values({outputs[0], outputs[1]}), values({input, input}));
}

TEST_F(Plans, KeepAnInputInInt8OnlyIfThatServesAllItsWeights) {
  PrecisionCounts counts;
  Context in_int8 = context();
  in_int8.precision = Precision::int8;
  in_int8.forces_int8 = true;
  const Tensor x = random({256, 192}), weight = random({160, 192}), dout = random({256, 160});
  const Index bytes = ops::rounded_input_bytes(in_int8, x, weight);
  if (bytes == 0) GTEST_SKIP() << "this target has no int8";
  const Tensor rounded = Tensor::dense(unwritten({ceil_div(bytes, 4)}).data, {bytes}, uint8);
  const Tensor dweight = unwritten(weight.sizes);
  ASSERT_TRUE(ops::round_input(in_int8, x, weight, rounded));
  ops::linear_backward(in_int8, dout, rounded, {}, {{}, dweight, {}});

  Plan plan;
  const View input = plan.input_as_given(), first = plan.input_as_given(), second = plan.input_as_given();
  const View kept = plan.keep_input(input, {first, second}, Precision::int8);
  const View gradient = plan.output(float32, {160, 192});
  plan.step("linear_backward", {{"dout", plan.input_as_given()}, {"input", kept}, {"dweight", gradient}},
            Precision::int8);
  WorkspaceHost host(context());
  std::vector<plan::StepReport> report;
  in_int8.counts = &counts;
  const std::vector<Tensor> outputs = plan.run(in_int8, {x, weight, weight, dout}, host, &report);
  EXPECT_TRUE(outputs[0].dtype == uint8 && outputs[0].sizes == Dims{bytes});
  EXPECT_TRUE(values({outputs[1]}) == values({dweight}));
  EXPECT_EQ(report[1].counts.int8, 256 * 192 * 160);
  EXPECT_EQ(counts.int8, report[0].counts.int8 + report[1].counts.int8);

  const auto keeps_a_copy = [&](const Tensor& second_weight) {
    const Tensor copy = plan.run(in_int8, {x, weight, second_weight, dout}, host)[0];
    return copy.dtype == float32 && values({copy}) == values({x});
  };
  EXPECT_TRUE(keeps_a_copy(random({192, 160}).transposed()));
  for (Index token = 64; token < 256; ++token) at(x, {token, 7}) *= 1000;  // The error guard refuses this.
  EXPECT_TRUE(keeps_a_copy(weight));
}

TEST_F(Plans, HandForeignStepsToTheHost) {
  struct Filler : WorkspaceHost {
    using WorkspaceHost::WorkspaceHost;

    void run_foreign_step(std::size_t number, const std::vector<ops::Value>& values) override {
      const auto& tensor = std::get<Tensor>(values[0]);
      const auto value = static_cast<float>(std::get<Index>(values[1]) + 100 * static_cast<Index>(number));
      for_each(tensor.sizes, [&](const Dims& index) { at(tensor, index) = value; });
    }
  };
  Plan plan;
  const Size n = plan.variable();
  plan.input_number(n);
  const View filled = plan.temporary(float32, {n}), out = plan.output(float32, {n + 1});
  plan.foreign_step("fill", {filled, 3 * n});
  plan.step("mul", {{"input", filled}, {"other", filled}, {"out", out.narrowed(0, 0, n)}});
  plan.foreign_step("fill", {out.narrowed(0, n, 1), n});
  Filler filler(context());
  EXPECT_EQ(values({plan.run(context(), {Index{2}}, filler)[0]}), (std::vector<float>{36, 36, 102}));
  WorkspaceHost host(context());
  EXPECT_TRUE(refuses([&] { plan.run(context(), {Index{2}}, host); }, "no foreign steps"));
}

TEST_F(Plans, RefuseAWrongStepAsItIsAdded) {
  Plan plan, other;
  const View x = plan.input_tensor(float32, {4}), given = plan.input_as_given();
  const auto copy_to = [&](const View& out) { plan.step("copy", {{"input", x}, {"out", out}}); };
  EXPECT_TRUE(refuses([&] { plan.step("sort", {}); }, "no operator sort"));
  EXPECT_TRUE(refuses([&] { plan.step("copy", {{"source", x}}); }, "no parameter source"));
  EXPECT_TRUE(refuses([&] { plan.step("copy", {{"input", x}}); }, "copy needs out"));
  EXPECT_TRUE(refuses([&] { plan.step("copy", {{"input", x}, {"input", x}}); }, "input twice"));
  EXPECT_TRUE(refuses([&] { copy_to(other.temporary(float32, {4})); }, "another plan"));
  EXPECT_TRUE(refuses([&] { copy_to({given.buffer, float32, 0, {4}, {1}}); }, "another plan"));
  EXPECT_TRUE(refuses([&] { copy_to({x.buffer, float32, 0, {4}, {}}); }, "as many strides"));
  EXPECT_TRUE(refuses([&] { plan.output(float32, plan::Sizes(9, Size(1))); }, "at most 8"));
  EXPECT_TRUE(refuses([&] { plan.keep_input(x, {}, Precision::int8); }, "needs a weight"));
  EXPECT_TRUE(refuses([&] { x.narrowed(1, 0, 1); }, "no axis 1"));
  EXPECT_TRUE(refuses([&] { given.unsqueezed(0); }, "not known"));
  EXPECT_EQ(plan.step_count(), 0U);
  ASSERT_TRUE(plan.match({outline({4}), outline({})}));
  EXPECT_TRUE(refuses([&] { copy_to(x); }, "cannot change"));
}

TEST_F(Plans, RefuseALayoutThatWouldLeaveItsMemory) {
  using Make = std::function<View(Plan&, const View&, const Size&)>;
  const auto refuses_view = [](const std::string& expected, const Make& make) {
    Plan plan;
    const Size n = plan.variable();
    const View x = plan.input_tensor(float32, {n});
    plan.foreign_step("read", {make(plan, x, n)});
    return refuses([&] { plan.match({outline({4})}); }, expected);
  };
  constexpr Index huge = Index{1} << 61;
  const auto in_room = [](const Size& bytes, const Size& offset, const plan::Sizes& sizes, const plan::Sizes& strides) {
    return [=](Plan& plan, auto&, auto&) { return View{plan.temporary(bytes), float32, offset, sizes, strides}; };
  };
  EXPECT_TRUE(refuses_view("leaves", [](Plan&, auto& x, auto& n) { return x.narrowed(0, 1, n); }));
  EXPECT_TRUE(refuses_view("leaves", [](Plan&, auto& x, auto&) { return x.narrowed(0, -1, 1); }));
  EXPECT_TRUE(refuses_view("leaves", [](Plan& p, auto&, auto& n) { return p.output(uint8, {n}).narrowed(0, n, 1); }));
  EXPECT_TRUE(refuses_view("leaves", in_room(27, 0, {4}, {2})));
  EXPECT_TRUE(refuses_view("not aligned", in_room(64, 2, {4}, {1})));
  EXPECT_TRUE(refuses_view("negative", in_room(64, 16, {4}, {-1})));
  EXPECT_TRUE(refuses_view("negative", in_room(-64, 0, {0}, {1})));
  EXPECT_TRUE(refuses_view("negative", [](Plan&, auto& x, auto& n) { return x.narrowed(0, 0, n - 5); }));
  EXPECT_TRUE(refuses_view("overflows", in_room(64, 0, {huge, 8}, {0, 0})));
  EXPECT_TRUE(refuses_view("overflows", in_room(64, 0, {2}, {huge})));
  EXPECT_TRUE(
      refuses_view("overflows", [](Plan& p, auto&, auto& n) { return p.temporary(uint8, {n * n * Size(huge)}); }));
  EXPECT_TRUE(refuses_view("has gaps", [](Plan& p, auto&, auto& n) { return p.output(float32, {n}, {2}); }));
  EXPECT_TRUE(refuses_view("in no input", [](Plan& p, auto&, auto&) { return p.temporary(uint8, {p.variable()}); }));
}

TEST_F(Plans, RefuseARunWithOtherInputsOrOutputs) {
  struct Forgetful : WorkspaceHost {
    using WorkspaceHost::WorkspaceHost;

    Tensor allocate_output(std::size_t number, const Tensor& form, bool is_gradient) override {
      return WorkspaceHost::allocate_output(number, form.narrowed(0, 0, 1), is_gradient);
    }
  };
  Plan plan;
  const View x = plan.input_tensor(float32, {plan.variable()});
  plan.step("add",
            {{"input", x}, {"other", plan.input_as_given()}, {"alpha", 1}, {"out", plan.output(float32, x.sizes)}});
  const Inputs inputs{random({4}), random({4})}, shorter{random({3}), random({3})};
  Forgetful forgetful(context());
  WorkspaceHost host(context());
  EXPECT_TRUE(refuses([&] { plan.run(context(), {}, host); }, "do not fit"));
  EXPECT_TRUE(refuses([&] { plan::Run(*plan.match(inputs), shorter, host); }, "do not fit"));
  EXPECT_TRUE(refuses([&] { plan.run(context(), inputs, forgetful); }, "output 0 was not allocated"));
  EXPECT_TRUE(refuses([&] { plan.run(context(), {inputs[0], shorter[1]}, host); }, "add: other must broadcast"));
}

TEST_F(Plans, MatchOnManyThreadsAtOnce) {
  Plan plan;
  const Size n = plan.variable();
  plan.input_number(n);
  plan.foreign_step("touch", {plan.temporary(uint8, {64 * n})});
  std::vector<std::thread> threads;
  for (Index value = 1; value <= 4; ++value) {
    threads.emplace_back([&plan, value] {
      for (int call = 0; call < 200; ++call) EXPECT_EQ(plan.match({value})->arena_bytes(), 64 * value);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

}  // namespace
}  // namespace imbrex::test
