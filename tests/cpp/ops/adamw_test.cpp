#include "support.h"

namespace imbrex::test {
namespace {

class AdamW : public OpsTest {
 protected:
  static constexpr ops::AdamWOptions options{0.1};

  // The moments are those of some earlier steps, so the squares are not negative.
  ops::AdamWUpdate update_of(const Tensor& parameter) {
    const auto like_parameter = [&] {
      return randomised({unwritten(parameter.sizes).data, float32, parameter.sizes, parameter.strides});
    };
    const Tensor squares = like_parameter();
    for_each(squares.sizes, [&](const Dims& index) { at(squares, index) = std::abs(at(squares, index)); });
    return {parameter, like_parameter(), {like_parameter(), squares, {}, 3}};
  }

  // Runs `step`, and returns the values that it left. It then puts the old ones back.
  template <class Step>
  std::vector<float> values_after(const std::vector<ops::AdamWUpdate>& updates, Step step) {
    std::vector<float*> elements;
    for (const ops::AdamWUpdate& update : updates) {
      for (const Tensor& tensor : {update.parameter, update.state.exp_avg, update.state.exp_avg_sq})
        for_each(tensor.sizes, [&](const Dims& index) { elements.push_back(&at(tensor, index)); });
    }
    const auto read = [&] {
      std::vector<float> all(elements.size());
      std::transform(elements.begin(), elements.end(), all.begin(), [](const float* element) { return *element; });
      return all;
    };
    const std::vector<float> before = read();
    step();
    std::vector<float> after = read();
    for (std::size_t i = 0; i < elements.size(); ++i) *elements[i] = before[i];
    return after;
  }

  // A gradient with gaps keeps an update out of every list, so this is the plain `map` schedule's result.
  std::vector<float> one_by_one(const std::vector<ops::AdamWUpdate>& updates) {
    return values_after(updates, [&] {
      for (const ops::AdamWUpdate& update : updates) {
        const Tensor spread = unwritten(update.gradient.sizes + Dims{2}).selected(update.gradient.rank(), 0);
        ops::copy(context(), update.gradient, spread);
        ops::adamw(on_threads(1), options, update.parameter, spread, update.state);
      }
    });
  }
};

TEST_F(AdamW, ManySmallTensorsShareOneParallelRegion) {
  std::vector<ops::AdamWUpdate> updates{update_of(random({0})), update_of(random({})), update_of(random({30001})),
                                        update_of(random({19, 50}).transposed())};
  for (int i = 0; i < 40; ++i) updates.push_back(update_of(random({up_to(16), up_to(300)})));
  const std::vector<float> expected = one_by_one(updates);
  regions = 0;
  EXPECT_TRUE(values_after(updates, [&] { ops::adamw_all(context(), options, updates); }) == expected);
  if (target_traits(context()).has_cpu_kernels) {
    EXPECT_EQ(regions, 1);
  }
}

TEST_F(AdamW, ParametersThatShareMemoryAreUpdatedInTurn) {
  const Tensor whole = random({20000});
  std::vector<ops::AdamWUpdate> updates{update_of(whole), update_of(random({15000})),
                                        update_of(whole.narrowed(0, 10, 50)), update_of(whole.narrowed(0, 900, 19000))};
  updates.push_back(updates[0]);
  updates.back().state.step += 1;
  updates[3].state.step = 1;  // the list's order counts, and not that of the steps
  const std::vector<float> expected = one_by_one(updates);
  EXPECT_TRUE(values_after(updates, [&] { ops::adamw_all(context(), options, updates); }) == expected);
}

}  // namespace
}  // namespace imbrex::test
