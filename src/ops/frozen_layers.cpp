// Applies frozen linear layers to one input, each with or without a low-rank adapter.
//
// An adapter's product of full size is an update in the epilogue of its layer's matmul. Its other products are thin.
#include <algorithm>

#include "ops/activation.h"
#include "ops/live_rows.h"
#include "ops/pending_rows.h"
#include "ops/quantized_weight.h"
#include "ops/thin_products.h"
#include "ops/weight_products.h"

namespace imbrex::ops {
namespace {

void check_layer(const Context& context, const Check& check, const Tensor& input, const FrozenLayer& layer) {
  const Index outputs = check_frozen_layer(context, check, input, layer.weight, layer.bias);
  check.shape("out", layer.out, input.sizes.without_last(1) + Dims{outputs});
  if (!layer.lora) return;
  const Lora& lora = *layer.lora;
  const Index rank = check.layer(input, lora.down, {});
  check.shape("dropped", lora.dropped, input.sizes);
  check.shape("up", lora.up, {outputs, rank});
  check.shape("hidden", lora.hidden, input.sizes.without_last(1) + Dims{rank});
  if (lora.hidden.is_half() || !is_contiguous(lora.hidden)) check.fail("hidden must be contiguous, and in float32");
}

void check_backward(const Context& context, const FrozenInput& input, const std::vector<FrozenLayerBackward>& layers) {
  const Check check("linear backward");
  if (layers.empty()) check.fail("at least one layer is needed");
  if (input.function) {
    if (!input.tensor || !input.gradient) check.fail("an activation needs input and dinput");
    const Activated activated{*input.function, *input.tensor, input.gain};
    check_gradients(check, activated, *input.gradient, input.dgain);
  } else if (input.gain || input.dgain) {
    check.fail("gain and dgain need an activation");
  }
  check.least_rank("dout", layers[0].dout, 1);
  const Dims rows = layers[0].dout.sizes.without_last(1);
  for (const auto& [layer, dout, gradients] : layers) {
    const Optional dropped = layer.lora ? layer.lora->dropped : Optional();
    if (layer.lora.has_value() != gradients.has_value()) check.fail("an adapter and its gradients come together");
    if (layer.lora && !dropped && !input.tensor) check.fail("input is needed for ddown");
    const Optional& like_input = input.tensor ? input.tensor : input.gradient ? input.gradient : dropped;
    if (!like_input) check.fail("dinput is needed for a layer without an adapter");
    check_layer(context, check, *like_input, layer);
    check.shape("input", *like_input, rows + like_input->sizes.last(1));
    check.shape("dinput", input.gradient, like_input->sizes);
    check.shape("dout", dout, rows + Dims{layer.weight.values.sizes[0]});
    if (!layer.lora) continue;
    check.shape("ddropped", gradients->dropped, like_input->sizes);
    check.shape("ddown", gradients->down, layer.lora->down.sizes);
    check.shape("dup", gradients->up, layer.lora->up.sizes);
  }
}

// Returns the input with the rows of all the leading axes as one, and the layers likewise.
FrozenInput as_matrices(Staging& staging, const FrozenInput& input, std::vector<FrozenLayerBackward>& layers) {
  for (auto& [layer, dout, gradients] : layers) {
    dout = staging.as_matrix(dout);
    if (!layer.lora) continue;
    layer.lora->dropped = staging.as_matrix(layer.lora->dropped);
    layer.lora->hidden = staging.as_matrix(layer.lora->hidden);
    gradients->dropped = staging.as_output_matrix(gradients->dropped);
  }
  return {staging.as_matrix(input.tensor), staging.as_output_matrix(input.gradient), input.function,
          staging.as_matrix(input.gain), staging.as_output_matrix(input.dgain)};
}

// An infinity or NaN in an adapter's input shows in its hidden values, so those stand for it.
LiveRows live_rows_of(const Context& context, const FrozenInput& input,
                      const std::vector<FrozenLayerBackward>& layers) {
  std::vector<Tensor> douts, factors;
  for (const FrozenLayerBackward& each : layers) {
    douts.push_back(each.dout);
    if (each.layer.lora) factors.push_back(each.layer.lora->hidden);
  }
  if (input.function) factors.push_back(*input.tensor);
  return {context, douts, factors};
}

// Sums the products into the input's gradient, in float32 until the last. Returns what the layers were applied to, if
// that is known and `wants_value`: the last product's epilogue computes an activation again as it differentiates it.
Optional input_gradient(const Context& context, LiveRows& live, const FrozenInput& input,
                        const std::vector<Tensor>& dys, std::vector<WeightProduct> products, bool wants_value) {
  const Optional x = input.function || wants_value ? live.input(*input.tensor) : Optional();
  if (!input.gradient) return x;
  const Tensor dx = live.output(*input.gradient);
  const Tensor total = dx.is_half() && products.size() > 1 ? live.empty(dx.sizes[1]) : dx;
  for (std::size_t i = 0; i < products.size(); ++i) {
    if (i > 0) products[i].bias_or_c = total;
    products[i].out = i + 1 < products.size() ? total : dx;
    if (i + 1 < products.size() || !input.function) backward_product(context, dys[i], products[i]);
  }
  if (!input.function) return x;
  Optional value = wants_value ? live.empty(x->sizes[1]) : Optional();
  if (value) value->dtype = x->dtype;
  const Optional gain = input.gain ? live.input(*input.gain) : Optional();
  const Optional dgain = input.gain ? live.output(*input.dgain) : Optional();
  activated_backward_product(context, dys.back(), products.back(), {*input.function, *x, gain}, value, dgain);
  return value;
}

// All tensors are matrices. Each run of thin products needs the results of the one before.
void backward_on_live_rows(const Context& context, const FrozenInput& input,
                           const std::vector<FrozenLayerBackward>& layers) {
  LiveRows live = live_rows_of(context, input, layers);
  ThinProducts thin(context);
  std::vector<Tensor> dys;
  std::vector<WeightProduct> products;
  struct Adapter {
    std::size_t layer;
    const Lora& lora;
    const LoraGradients& gradients;
    Tensor up_transposed, down, dhidden;
  };
  std::vector<Adapter> adapters;
  for (const auto& [layer, dout, gradients] : layers) {
    dys.push_back(live.input(dout));
    products.push_back({layer.weight, {}, {}});
    if (!layer.lora) continue;
    const Lora& lora = *layer.lora;
    thin.multiply_columns(dys.back(), live.input(lora.hidden), gradients->up.transposed());
    adapters.push_back({dys.size() - 1, lora, *gradients, thin.prepared(lora.up.transposed()), thin.prepared(lora.down),
                        live.empty(lora.down.sizes[0])});
  }
  thin.run();

  for (const Adapter& each : adapters)
    thin.multiply_rows(dys[each.layer], each.up_transposed, each.lora.scale, each.dhidden);
  thin.run();

  bool wants_value = false;
  for (const Adapter& each : adapters) {
    wants_value |= !each.lora.dropped;
    if (!each.lora.dropped) products[each.layer].update = {each.dhidden, each.down};
    if (each.gradients.dropped) gemm(context, {each.dhidden, each.down, live.output(*each.gradients.dropped)});
  }
  const Optional value = input_gradient(context, live, input, dys, products, wants_value);

  for (const Adapter& each : adapters)
    thin.multiply_columns(each.lora.dropped ? live.input(*each.lora.dropped) : *value, each.dhidden,
                          each.gradients.down);
  thin.run();
  live.finish();
}

bool products_follow(const std::vector<FrozenLayer>& layers) {
  return std::any_of(layers.begin(), layers.end(),
                     [](const FrozenLayer& layer) { return layer.out && layer.out->elements() > 0; });
}

// A few rows make an adapter's first product like a layer's: all its time goes into reading the weight.
bool are_few_rows(const Context& context, const Tensor& x, const std::vector<FrozenLayer>& layers) {
  const auto has_own_input = [](const FrozenLayer& layer) { return layer.lora && layer.lora->dropped; };
  return x.sizes[0] <= tile::LowRankUpdate::most_rows_by_columns && target_of(context).traits.has_cpu_kernels &&
         std::none_of(layers.begin(), layers.end(), has_own_input);
}

// Computes the adapters' hidden values with the matmul for few rows, in float32.
void project_down(Context context, const Tensor& x, const std::vector<FrozenLayer>& layers) {
  std::vector<WeightProduct> products;
  for (const FrozenLayer& layer : layers) {
    if (!layer.lora) continue;
    products.reserve(layers.size());
    products.push_back(
        {layer.lora->down, {}, Tensor::dense(layer.lora->hidden.data, {x.sizes[0], layer.lora->down.sizes[0]})});
  }
  if (products.empty()) return;
  context.precision = Precision::highest;
  forward_products(context, x, products);
  for (const FrozenLayer& layer : layers) {
    if (!layer.lora) continue;
    auto* hidden = static_cast<float*>(layer.lora->hidden.data);
    std::transform(hidden, hidden + layer.lora->hidden.elements(), hidden,
                   [&](float value) { return value * layer.lora->scale; });
  }
}

// Has the adapters read each band of a pending input while it is in the cache.
void project_down_in_bands(PendingRows& pending, std::vector<Lora> adapters) {
  pending.set_reader([adapters = std::move(adapters)](const Context& worker, tile::Span rows, const Tensor& band) {
    ThinProducts of_band(worker);
    for (const Lora& lora : adapters)
      of_band.multiply_rows(band, lora.down, lora.scale, lora.hidden.narrowed(0, rows.first, rows.count));
    of_band.run();
  });
}

}  // namespace

void frozen_linear(const Context& context, const Tensor& input, const FrozenWeight& weight, const Optional& bias,
                   const Tensor& out) {
  frozen_layers(context, input, {{weight, bias, {}, out}});
}

void frozen_linear_backward(const Context& context, const Tensor& dout, const FrozenWeight& weight,
                            const Tensor& dinput) {
  const Check check("linear backward");
  const Index outputs = check_frozen_layer(context, check, dinput, weight, {});
  check.shape("dout", dout, dinput.sizes.without_last(1) + Dims{outputs});
  Staging staging(context);
  const Tensor all_dy = staging.as_matrix(dout), all_dx = staging.as_output_matrix(dinput);
  {
    LiveRows live(context, all_dy, Optional());
    const Tensor dy = live.input(all_dy);
    backward_product(context, dy, {weight, {}, live.output(all_dx)});
    live.finish();
  }
  staging.finish();
}

void frozen_layers(const Context& context, const Tensor& input, const std::vector<FrozenLayer>& layers) {
  const Check check("linear");
  check.least_rank("input", input, 1);
  for (const FrozenLayer& layer : layers) check_layer(context, check, input, layer);

  Staging staging(context);
  ThinProducts thin(context);
  const Tensor x = staging.as_matrix(input);
  PendingRows* pending = products_follow(layers) ? PendingRows::of(context) : nullptr;
  if (pending == nullptr) tile::complete_input(context);
  const bool are_few = are_few_rows(context, x, layers);
  if (are_few) project_down(context, x, layers);
  std::vector<Lora> in_bands;
  std::vector<WeightProduct> products;
  products.reserve(layers.size());
  for (const FrozenLayer& layer : layers) {
    if (layer.out) products.push_back({layer.weight, layer.bias, staging.as_output_matrix(*layer.out)});
    if (!layer.lora) continue;
    const Lora& lora = *layer.lora;
    const Tensor hidden = staging.as_output_matrix(lora.hidden);
    if (pending != nullptr && !lora.dropped) {
      in_bands.push_back({{}, staging.in_float(lora.down), lora.up, lora.scale, hidden});
    } else if (!are_few) {
      thin.multiply_rows(lora.dropped ? staging.as_matrix(*lora.dropped) : x, lora.down, lora.scale, hidden);
    }
    if (!layer.out) continue;
    const Tensor up = lora.up.transposed();
    products.back().update = {hidden, is_read_by_columns(hidden, up) ? up : thin.prepared(up)};
  }
  thin.run();
  if (pending != nullptr && !in_bands.empty()) project_down_in_bands(*pending, std::move(in_bands));
  if (!products.empty()) forward_products(context, x, products);
  staging.finish();
}

void frozen_layers_backward(const Context& context, const FrozenInput& input, std::vector<FrozenLayerBackward> layers) {
  check_backward(context, input, layers);
  Staging staging(context);
  const FrozenInput matrices = as_matrices(staging, input, layers);
  backward_on_live_rows(context, matrices, layers);
  staging.finish();
}

}  // namespace imbrex::ops
