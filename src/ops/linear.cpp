#include "ops/linear.h"

#include "ops/activation.h"
#include "ops/check.h"
#include "ops/live_rows.h"
#include "ops/weight_products.h"

namespace imbrex::ops {
namespace {

void check_forward(const Tensor& input, const Tensor& weight, const Optional& bias, const Tensor& out) {
  const Check check("linear");
  const Index features = check.layer(input, weight, bias);
  check.shape("out", out, input.sizes.without_last(1) + Dims{features});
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
                         NumberFormat format) {
  if (gradients.weight) {
    gemm(context, {dy.transposed(), *x, *gradients.weight, {}, gradients.bias, nullptr, format});
  } else if (gradients.bias) {
    sum(context, dy, *gradients.bias);
  }
}

// The product for a weight's gradient, of which only the input's data exists.
Gemm weight_gradient_product(const Context& context, const Tensor& x, const Tensor& like_gradient) {
  Tensor dweight = like_gradient;
  const bool by_columns = dweight.strides[0] < dweight.strides[1];
  dweight.strides = by_columns ? Dims{1, dweight.sizes[0]} : Dims{dweight.sizes[1], 1};
  return {Tensor::dense(nullptr, {dweight.sizes[0], x.sizes[0]}), x, dweight, {}, {}, nullptr, linear_format(context)};
}

Tensor outline_as_matrix(const Dims& sizes) {
  return Tensor::dense(nullptr, {sizes.without_last(1).product(), sizes[-1]});
}

void check_rounded(const Check& check, const Context& context, const Gemm& product, const Tensor& rounded) {
  const Index bytes = packed_bytes(context, product, false);
  if (bytes == 0) check.fail("a rounded input is only for a product in int8");
  check.shape("the rounded input", rounded, {bytes}, uint8);
  if (rounded.strides[0] != 1) check.fail("the rounded input must be dense");
}

void backward_from_rounded(const Context& context, const Tensor& dout, const Tensor& rounded, const Optional& weight,
                           const LinearGradients& gradients, const Optional& accumulated) {
  const Check check("linear backward");
  if (!gradients.weight) check.fail("a rounded input is only for dweight");
  check.least_rank("dout", dout, 1);
  check.least_rank("dweight", *gradients.weight, 2);
  const Tensor x = outline_as_matrix(dout.sizes.without_last(1) + gradients.weight->sizes.last(1));
  check.shape("dweight", gradients.weight, {dout.sizes[-1], x.sizes[1]});
  check.shape("dbias", gradients.bias, dout.sizes.last(1));
  Gemm product = weight_gradient_product(context, x, *gradients.weight);
  check_rounded(check, context, product, rounded);
  if (!(product.c.strides == gradients.weight->strides)) check.fail("dweight must be dense");

  if (gradients.input) linear_backward(context, dout, {}, weight, {gradients.input, {}, {}}, accumulated);
  Staging staging(context);
  tile::PackedOperand packed{rounded.data, true};
  product.a = staging.as_matrix(dout).transposed();
  product.a_row_sums = gradients.bias;
  product.packed_b = &packed;
  gemm(context, product);
}

}  // namespace

void matmul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out) {
  const Check check("matmul");
  check.shape("out", out, check.product(input, other));
  gemm(context, {input, other, out});
}

void linear(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
            const Tensor& out) {
  projections(context, input, {{weight, bias, out}});
}

void projections(const Context& context, const Tensor& input, const std::vector<Projection>& layers) {
  for (const Projection& layer : layers) check_forward(input, layer.weight, layer.bias, layer.out);
  Staging staging(context);
  const Tensor x = staging.as_matrix(input);
  std::vector<WeightProduct> products;
  products.reserve(layers.size());
  for (const Projection& layer : layers)
    products.push_back({layer.weight, layer.bias, staging.as_output_matrix(layer.out), {}, /*has_fp8=*/true});
  forward_products(context, x, products);
  staging.finish();
}

Index rounded_input_bytes(const Context& context, const Tensor& input, const Tensor& weight) {
  Check("linear").layer(input, weight, {});
  if (std::min(weight.sizes[0], weight.sizes[1]) < 2) return 0;  // whose strides do not say how it lies
  return packed_bytes(context, weight_gradient_product(context, outline_as_matrix(input.sizes), weight), false);
}

bool round_input(const Context& context, const Tensor& input, const Tensor& weight, const Tensor& rounded) {
  const Check check("linear");
  check.layer(input, weight, {});
  Staging staging(context);
  Gemm product = weight_gradient_product(context, staging.as_matrix(input), weight);
  check_rounded(check, context, product, rounded);
  tile::PackedOperand packed{rounded.data};
  product.packed_b = &packed;
  pack_ahead(context, product);
  return packed.is_filled;
}

void linear_activate(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
                     Activation activation, const Optional& out, const Tensor& activated) {
  check_forward(input, weight, bias, out.value_or(activated));
  if (out) Check("linear").shape("activated", activated, out->sizes);
  Staging staging(context);
  const Tensor x = staging.as_matrix(input), y = staging.as_output_matrix(activated);
  const WeightProduct product{weight, bias, out ? staging.as_output_matrix(*out) : y};
  with_function(activation, [&](auto function) {
    forward_product(context, x, product, kernels::Activate<float, decltype(function)>{}, {y});
  });
  staging.finish();
}

void linear_backward(const Context& context, const Tensor& dout, const Optional& input, const Optional& weight,
                     const LinearGradients& gradients, const Optional& accumulated) {
  if (input && input->dtype == uint8)
    return backward_from_rounded(context, dout, *input, weight, gradients, accumulated);
  const NumberFormat format = context.fp8 != NumberFormat::float32 ? context.fp8 : linear_format(context);
  const Check check("linear backward");
  check_backward(check, dout, input, weight, gradients);
  if (gradients.input) check.shape("accumulated", accumulated, gradients.input->sizes);

  Staging staging(context);
  const Tensor all_dy = staging.as_matrix(dout);
  const Optional all_x = gradients.weight ? staging.as_matrix(input) : Optional();
  const Optional dx = staging.as_output_matrix(gradients.input), addend = staging.as_matrix(accumulated);
  {
    LiveRows live(context, all_dy, all_x);
    const Tensor dy = live.input(all_dy);
    if (dx)
      backward_product(context, dy,
                       {*weight, live.skips() ? Optional() : addend, live.output(*dx), {}, /*has_fp8=*/true});
    parameter_gradients(context, dy, all_x ? live.input(*all_x) : Optional(), gradients, format);
    live.finish();
    if (dx && addend && live.skips()) add(context, *dx, *addend, 1, *dx);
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
    const WeightProduct product{weight, {}, live.output(*all_dx)};
    const Optional gain = dgain ? live.input(*all_gain) : Optional();
    const Optional live_dgain = dgain ? live.output(*all_dgain) : Optional();
    activated_backward_product(context, dy, product, {activated.function, x, gain}, value, live_dgain);
    parameter_gradients(context, dy, value, gradients, linear_format(context));
    live.finish();
  }
  staging.finish();
}

}  // namespace imbrex::ops
