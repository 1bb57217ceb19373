#include "ops/activation.h"
#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

void binary(const Context& context, const Check& check, const Kernel<tile::Work>& kernel, const Tensor& input,
            const Tensor& other, const Tensor& out) {
  if (!broadcast(input.sizes, other.sizes)) {
    check.fail("other must broadcast with input's shape " + describe(input.sizes) + ", but has " +
               describe(other.sizes));
  }
  check.broadcasts("input", input, out.sizes);
  check.broadcasts("other", other, out.sizes);
  check.type("out", out);
  map(context, kernel, {input, other, out});
}

}  // namespace

void copy(const Context& context, const Tensor& input, const Tensor& out) {
  const Check check("copy");
  check.broadcasts("input", input, out.sizes);
  check.type("out", out);
  map(context, kernels::Copy<float>{}, {input, out});
}

void add(const Context& context, const Tensor& input, const Tensor& other, float alpha, const Tensor& out) {
  binary(context, Check("add"), kernels::Add<float>{alpha}, input, other, out);
}

void mul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out) {
  binary(context, Check("mul"), kernels::Mul<float>{}, input, other, out);
}

void activate(const Context& context, Activation activation, const Tensor& input, const Tensor& out) {
  const Check check("activation");
  check.type("input", input);
  check.shape("out", out, input.sizes);
  with_function(activation,
                [&](auto function) { map(context, kernels::Activate<float, decltype(function)>{}, {input, out}); });
}

void activate_backward(const Context& context, Activation activation, const Tensor& dout, const Tensor& input,
                       const Tensor& dinput) {
  const Check check("activation backward");
  check.type("input", input);
  check.shape("dout", dout, input.sizes);
  check.shape("dinput", dinput, input.sizes);
  with_function(activation, [&](auto function) {
    map(context, kernels::ActivateBackward<float, decltype(function)>{}, {dout, input, dinput});
  });
}

void dropout(const Context& context, const Tensor& input, double probability, const Tensor& seed, const Tensor& out) {
  const Check check("dropout");
  check.type("input", input);
  check.probability("p", probability);
  check.shape("out", out, input.sizes);
  const kernels::DropoutFactor factor(probability, tile::Random(check.seed(seed)));
  map(context, kernels::Dropout<float>{factor}, {input, positions(input.sizes), out});
}

}  // namespace imbrex::ops
