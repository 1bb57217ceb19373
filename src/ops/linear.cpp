#include "ops/activation.h"
#include "ops/check.h"
#include "ops/launch.h"
#include "ops/live_rows.h"

namespace imbrex::ops {
namespace {

// Returns the product, whose C is a stand-in if `out` is no matrix.
Gemm linear_product(Staging& staging, const Tensor& input, const Tensor& weight, const Optional& bias,
                    const Tensor& out) {
  const Check check("linear");
  const Index features = check.layer(input, weight, bias);
  check.shape("out", out, input.sizes.without_last(1) + Dims{features});
  return {staging.as_matrix(input), weight.transposed(), staging.as_output_matrix(out), bias};
}

void check_backward(const Check& check, const Tensor& dout, const Optional& input, const Optional& weight,
                    const LinearGradients& gradients) {
  check.least_rank("dout", dout, 1);
  if (gradients.input && !weight) check.fail("weight is needed for dinput");
  if (gradients.weight && !input) check.fail("input is needed for dweight");
  if (const Optional& known = weight ? weight : input) {
    check.least_rank(weight ? "weight" : "input", *known, 1);
    const Dims input_sizes = dout.sizes.without_last(1) + known->sizes.last(1),
               weight_sizes{dout.sizes[-1], known->sizes[-1]};
    check.shape("input", input, input_sizes);
    check.shape("dinput", gradients.input, input_sizes);
    check.shape("weight", weight, weight_sizes);
    check.shape("dweight", gradients.weight, weight_sizes);
  }
  check.shape("dbias", gradients.bias, dout.sizes.last(1));
}

void parameter_gradients(const Context& context, const Tensor& dy, const Optional& x, const LinearGradients& gradients,
                         Fp8 fp8 = Fp8::none) {
  if (gradients.weight) {
    gemm(context, {dy.transposed(), *x, *gradients.weight, {}, gradients.bias, nullptr, fp8});
  } else if (gradients.bias) {
    sum(context, dy, *gradients.bias);
  }
}

}  // namespace

void matmul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out) {
  const Check check("matmul");
  check.shape("out", out, check.product(input, other));
  gemm(context, {input, other, out});
}

void linear(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
            const Tensor& out) {
  Staging staging(context);
  Gemm product = linear_product(staging, input, weight, bias, out);
  product.format = context.fp8 == Fp8::none ? Fp8::none : Fp8::e4m3;
  gemm(context, product);
  staging.finish();
}

void linear_activate(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
                     Activation activation, const Tensor& out, const Tensor& activated) {
  Staging staging(context);
  const Gemm product = linear_product(staging, input, weight, bias, out);
  Check("linear").shape("activated", activated, out.sizes);
  with_function(activation, [&](auto function) {
    gemm(context, product, kernels::Activate<float, decltype(function)>{}, {staging.as_output_matrix(activated)});
  });
  staging.finish();
}

void linear_backward(const Context& context, const Tensor& dout, const Optional& input, const Optional& weight,
                     const LinearGradients& gradients, const Optional& dinput_so_far) {
  const Check check("linear backward");
  check_backward(check, dout, input, weight, gradients);
  if (gradients.input) check.shape("dinput_so_far", dinput_so_far, gradients.input->sizes);

  Staging staging(context);
  const Tensor all_dy = staging.as_matrix(dout);
  const Optional all_x = gradients.weight ? staging.as_matrix(input) : Optional();
  const Optional dx = staging.as_output_matrix(gradients.input), so_far = staging.as_matrix(dinput_so_far);
  {
    LiveRows live(context, all_dy, all_x);
    const Tensor dy = live.input(all_dy);
    if (dx)
      gemm(context, {dy, *weight, live.output(*dx), live.skips() ? Optional() : so_far, {}, nullptr, context.fp8});
    parameter_gradients(context, dy, all_x ? live.input(*all_x) : Optional(), gradients, context.fp8);
    live.finish();
    if (dx && so_far && live.skips()) add(context, *dx, *so_far, 1, *dx);
  }
  staging.finish();
}

void activated_linear_backward(const Context& context, const Tensor& dout, const Activated& activated,
                               const Tensor& weight, const LinearGradients& gradients, const Optional& dgain) {
  const Check check("linear backward");
  if (!gradients.input) check.fail("dinput is needed");
  check_backward(check, dout, activated.input, weight, gradients);
  check_gradients(check, activated, *gradients.input, dgain);

  Staging staging(context);
  const Tensor all_dy = staging.as_matrix(dout), all_x = staging.as_matrix(activated.input);
  const Optional all_gain = staging.as_matrix(activated.gain);
  const Optional all_dx = staging.as_output_matrix(gradients.input), all_dgain = staging.as_output_matrix(dgain);
  {
    LiveRows live(context, all_dy, all_x);
    const Tensor dy = live.input(all_dy), x = live.input(all_x);
    const Optional value = gradients.weight ? live.empty(x.sizes[1], x.dtype) : Optional();
    const Gemm product{dy, weight, live.output(*all_dx)};
    with_function(activated.function, [&](auto function) {
      using Function = decltype(function);
      if (!dgain) return gemm(context, product, kernels::ActivateBackward<float, Function>{}, {x, value, product.c});
      gemm(context, product, kernels::GateBackward<float, Function>{},
           {x, live.input(*all_gain), value, live.output(*all_dgain), product.c});
    });
    parameter_gradients(context, dy, value, gradients);
    live.finish();
  }
  staging.finish();
}

}  // namespace imbrex::ops
