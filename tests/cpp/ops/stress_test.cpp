#include <cfenv>
#include <functional>

#include "imbrex/tile/lane.h"
#include "support.h"

namespace imbrex::test {
namespace {

// Refuses one request.
class FailingWorkspace final : public Workspace {
 public:
  explicit FailingWorkspace(int successes) : successes_(successes) {}

  void* take(std::size_t bytes) override { return successes_-- == 0 ? throw std::bad_alloc() : real.take(bytes); }
  void give_back() noexcept override { real.give_back(); }

  StrictWorkspace real;

 private:
  int successes_;
};

class Stress : public OpsTest {
 protected:
  struct Call {
    std::function<void(const Context&)> run;
    Tensor result;
  };

  // One for each schedule, on layouts that need temporaries.
  std::vector<Call> calls() {
    const Tensor x = random({40, 24}).transposed(), y = unwritten({24, 40}), weight = random({40, 40});
    const Tensor dweight = unwritten({40, 40}), dbias = unwritten({40}), statistics = unwritten({2, 24});
    const ops::Norm norm{x, {40}, {}, {}, 1e-5F, true, random({24}), random({24})};
    return {
        {[=](const Context& on) { ops::activate(on, {ops::Activation::gelu, x}, y); }, y},
        {[=](const Context& on) { ops::norm_backward(on, norm, {}, x, {}, {y, {}, {}, dbias}); }, y},
        {[=](const Context& on) { ops::linear_backward(on, x, x, weight, {y, dweight, dbias}); }, dweight},
        {[=](const Context& on) { ops::attention(on, {x, x, x, {}}, y, statistics); }, y},
    };
  }
};

TEST_F(Stress, AFailedAllocationThrowsLeaksNothingAndTheNextCallWorks) {
  for (const Call& call : calls()) {
    call.run(context());
    const std::vector<float> expected = values({call.result});
    for (int successes = 0, failed = 1; failed != 0; ++successes) {
      FailingWorkspace workspace(successes);
      const Context failing{&workspace, context().threads};
      failed = 0;
      try {
        call.run(failing);
      } catch (const std::bad_alloc&) {
        failed = 1;
        call.run(failing);
      }
      EXPECT_TRUE(workspace.real.is_empty());
      EXPECT_TRUE(values({call.result}) == expected);
    }
  }
}

TEST_F(Stress, TheCallersFloatingPointModeIsUnchanged) {
  const volatile float tiny = 1e-39F;
  for (const Call& call : calls()) {
    call.run(on_threads(1));
    EXPECT_NE(tile::to_bits(tiny * 2), 0);
    EXPECT_EQ(std::fegetround(), FE_TONEAREST);
  }
}

TEST_F(Stress, SubnormalsAreKept) {
  const Tensor tiny = unwritten({8, 8}), ones = unwritten({8, 8}), out = unwritten({8, 8});
  std::fill_n(static_cast<float*>(tiny.data), 64, 0x1p-140F);
  std::fill_n(static_cast<float*>(ones.data), 64, 1.F);
  ops::add(context(), tiny, tiny, 1, out);
  EXPECT_EQ(at(out, {3, 3}), 0x1p-139F);
  ops::mul(context(), tiny, ones, out);
  EXPECT_EQ(at(out, {3, 3}), 0x1p-140F);
  std::fill_n(static_cast<float*>(tiny.data), 64, 0x1p-136F);  // the least that a GPU's TF32 holds
  ops::matmul(context(), tiny, ones, out);
  EXPECT_EQ(at(out, {3, 3}), 0x1p-133F);
}

}  // namespace
}  // namespace imbrex::test
