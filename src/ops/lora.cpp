#include "ops/frozen_weight.h"
#include "ops/launch.h"
#include "ops/live_rows.h"

namespace imbrex::ops {
namespace {

void check_adapter(const Check& check, const Tensor& input, const Tensor& weight, const Lora& lora) {
  const Index rank = check.layer(input, lora.down, {});
  check.shape("dropped", lora.dropped, input.sizes);
  check.shape("up", lora.up, {weight.sizes[0], rank});
  check.shape("hidden", lora.hidden, input.sizes.without_last(1) + Dims{rank});
}

// Several products read it, so it is widened once, unless a matrix unit might take it with the weight as it is.
// A copy lies by rows, so other layouts stay too: they are rounded otherwise, and the layer has to keep its bits.
Tensor for_products(Staging& staging, const Tensor& matrix, const Tensor& weight) {
  return matrix.dtype == weight.dtype || matrix.strides[1] != 1 ? matrix : staging.for_schedule(matrix);
}

}  // namespace

void lora_linear(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
                 const Lora& lora, const Optional& out) {
  const Check check("linear");
  check.shape("out", out, input.sizes.without_last(1) + Dims{check_frozen_layer(context, check, input, weight, bias)});
  check_adapter(check, input, weight, lora);

  Staging staging(context);
  const Tensor x = for_products(staging, staging.as_matrix(input), weight);
  const Tensor hidden = staging.as_output_matrix(lora.hidden);
  gemm(context, {lora.dropped ? staging.as_matrix(*lora.dropped) : x, lora.down.transposed(), hidden});
  if (out) {
    const LowRankUpdate update{hidden, lora.up.transposed()};
    forward_products(context, x, {{weight, bias, staging.as_output_matrix(*out), update}});
  }
  staging.finish();
}

void lora_linear_backward(const Context& context, const Tensor& dout, const Tensor& input, const Tensor& weight,
                          const Lora& lora, const LoraGradients& gradients) {
  const Check check("linear backward");
  check.shape("dout", dout, input.sizes.without_last(1) + Dims{check_frozen_layer(context, check, input, weight, {})});
  check_adapter(check, input, weight, lora);
  check.shape("dinput", gradients.input, input.sizes);
  check.shape("ddropped", gradients.dropped, input.sizes);
  check.shape("ddown", gradients.down, lora.down.sizes);
  check.shape("dup", gradients.up, lora.up.sizes);

  Staging staging(context);
  const Tensor all_dy = staging.as_matrix(dout), all_x = staging.as_matrix(lora.dropped.value_or(input));
  const Tensor all_hidden = staging.as_matrix(lora.hidden);
  const Optional all_dx = staging.as_output_matrix(gradients.input);
  const Optional all_ddropped = staging.as_output_matrix(gradients.dropped);
  {
    LiveRows live(context, all_dy, all_x);
    Staging widened(context);
    const Tensor dy = for_products(widened, live.input(all_dy), weight),
                 dhidden = live.empty(lora.up.sizes[1], dy.dtype);
    gemm(context, {dy, lora.up, dhidden});
    gemm(context, {live.input(all_hidden).transposed(), dy, gradients.up.transposed()});
    gemm(context, {dhidden.transposed(), live.input(all_x), gradients.down});
    if (all_ddropped) gemm(context, {dhidden, lora.down, live.output(*all_ddropped)});
    if (all_dx) {
      WeightProduct product{weight, {}, live.output(*all_dx)};
      if (!lora.dropped) product.update = {dhidden, lora.down};
      backward_product(context, dy, product);
    }
    widened.finish();
    live.finish();
  }
  staging.finish();
}

}  // namespace imbrex::ops
