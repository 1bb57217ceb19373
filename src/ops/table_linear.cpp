// Holds the table's entries for matmuls and linear layers.
#include "ops/table.h"

namespace imbrex::ops {
namespace {

LinearGradients gradients_of(const Arguments& args) {
  return {args.optional("dinput"), args.optional("dweight"), args.optional("dbias")};
}

Optional copy_of(const Tensor* tensor) { return tensor == nullptr ? Optional() : *tensor; }

FrozenWeight frozen_weight_of(const Arguments& args, std::string_view name) {
  return {args.tensor(name), args.optional("block_scales"), args.block_format("format")};
}

// Returns the number of layers. Each of the lists that is given must have an entry for each.
std::size_t count_layers(const Arguments& args, std::initializer_list<std::string_view> lists) {
  const std::size_t layers = args.length("weights");
  for (const std::string_view name : lists) {
    if (args.has(name) && args.length(name) != layers) args.fail(name, "must be as long as weights");
  }
  return layers;
}

// A layer has an adapter if `downs` has a tensor for it.
std::vector<FrozenLayer> frozen_layers_of(const Arguments& args) {
  const std::size_t count =
      count_layers(args, {"block_scales", "formats", "dropped", "downs", "ups", "hiddens", "scales"});
  const std::vector<double> scales = args.numbers("scales");
  std::vector<FrozenLayer> layers;
  layers.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const Tensor *weight = args.tensor_in("weights", i), *down = args.tensor_in("downs", i);
    if (weight == nullptr) args.fail("weights", "must be a list of tensors, but got nothing");
    const FrozenWeight frozen(*weight, copy_of(args.tensor_in("block_scales", i)), args.block_format("formats", i));
    layers.push_back({frozen, {}, {}});
    if (down == nullptr) continue;
    const Tensor *up = args.tensor_in("ups", i), *hidden = args.tensor_in("hiddens", i);
    if (up == nullptr || hidden == nullptr)
      args.fail(up != nullptr ? "hiddens" : "ups", "must have a tensor for each of downs");
    layers.back().lora =
        Lora{copy_of(args.tensor_in("dropped", i)), *down, *up, static_cast<float>(scales[i]), *hidden};
  }
  return layers;
}

void call_frozen_layers(const Context& context, const Arguments& args) {
  std::vector<FrozenLayer> layers = frozen_layers_of(args);
  count_layers(args, {"biases", "outs"});
  for (std::size_t i = 0; i < layers.size(); ++i) {
    layers[i].bias = copy_of(args.tensor_in("biases", i));
    layers[i].out = copy_of(args.tensor_in("outs", i));
  }
  frozen_layers(context, args.tensor("input"), layers);
}

void call_frozen_layers_backward(const Context& context, const Arguments& args) {
  count_layers(args, {"douts", "ddropped", "ddowns", "dups"});
  std::vector<FrozenLayerBackward> layers;
  for (const FrozenLayer& layer : frozen_layers_of(args)) {
    const std::size_t i = layers.size();
    const Tensor *dout = args.tensor_in("douts", i), *ddown = args.tensor_in("ddowns", i),
                 *dup = args.tensor_in("dups", i);
    if (dout == nullptr) args.fail("douts", "must have a tensor for each of weights");
    layers.push_back({layer, *dout, {}});
    if (ddown != nullptr && dup != nullptr)
      layers.back().gradients = LoraGradients{copy_of(args.tensor_in("ddropped", i)), *ddown, *dup};
  }
  FrozenInput input{args.optional("input"), args.optional("dinput"), {}, args.optional("gain"), args.optional("dgain")};
  if (args.has("function")) input.function = args.activation("function");
  frozen_layers_backward(context, input, layers);
}

// A layer whose result is left out is not computed.
std::vector<Projection> projections_of(const Arguments& args) {
  const std::size_t count = count_layers(args, {"biases", "outs"});
  std::vector<Projection> layers;
  layers.reserve(count);
  for (std::size_t i = 0; i < count; ++i) {
    const Tensor *weight = args.tensor_in("weights", i), *result = args.tensor_in("outs", i);
    if (result == nullptr) continue;
    if (weight == nullptr) args.fail("weights", "must have a tensor for each of outs");
    layers.push_back({*weight, copy_of(args.tensor_in("biases", i)), *result});
  }
  return layers;
}

}  // namespace

void add_linear_operators(Table& table) {
  table.add("matmul", {in("input"), in("other"), out("out")}, [](const Context& context, const Arguments& args) {
    matmul(context, args.tensor("input"), args.tensor("other"), args.tensor("out"));
  });

  table.add("linear", {in("input"), in("weight"), optional_in("bias"), out("out")},
            [](const Context& context, const Arguments& args) {
              linear(context, args.tensor("input"), args.tensor("weight"), args.optional("bias"), args.tensor("out"));
            });

  table.add("projections", {in("input"), in("weights"), in("biases"), out("outs")},
            [](const Context& context, const Arguments& args) {
              projections(context, args.tensor("input"), projections_of(args));
            });

  table.add("grouped_mm", {in("input"), in("weight"), in("offsets"), out("out")},
            [](const Context& context, const Arguments& args) {
              grouped_mm(context, args.tensor("input"), args.tensor("weight"), args.tensor("offsets"),
                         args.tensor("out"));
            });

  table.add("linear_activate",
            {in("input"), in("weight"), optional_in("bias"), in("function"), optional_out("out"), out("activated")},
            [](const Context& context, const Arguments& args) {
              linear_activate(context, args.tensor("input"), args.tensor("weight"), args.optional("bias"),
                              args.activation("function"), args.optional("out"), args.tensor("activated"));
            });

  table.add("rounded_input_bytes", {in("input"), in("weight")}, [](const Context& context, const Arguments& args) {
    return Value(rounded_input_bytes(context, args.tensor("input"), args.tensor("weight")));
  });

  table.add("round_input", {in("input"), in("weight"), out("rounded")},
            [](const Context& context, const Arguments& args) {
              return Value(round_input(context, args.tensor("input"), args.tensor("weight"), args.tensor("rounded")));
            });

  // The input's gradient is added to `accumulated`, and the sum goes to `dinput`.
  table.add("linear_backward",
            {in("dout"), optional_in("input"), optional_in("weight"), optional_in("accumulated"),
             optional_out("dinput"), optional_out("dweight"), optional_out("dbias")},
            [](const Context& context, const Arguments& args) {
              linear_backward(context, args.tensor("dout"), args.optional("input"), args.optional("weight"),
                              gradients_of(args), args.optional("accumulated"));
            });

  table.add("activated_linear_backward",
            {in("dout"), in("function"), in("input"), optional_in("gain"), in("weight"), optional_out("dinput"),
             optional_out("dweight"), optional_out("dbias"), optional_out("dgain")},
            [](const Context& context, const Arguments& args) {
              const Activated activated{args.activation("function"), args.tensor("input"), args.optional("gain")};
              activated_linear_backward(context, args.tensor("dout"), activated, args.tensor("weight"),
                                        gradients_of(args), args.optional("dgain"));
            });

  table.add("quantize", {in("weight"), out("blocks")}, [](const Context& context, const Arguments& args) {
    quantize(context, args.tensor("weight"), args.tensor("blocks"));
  });

  // A weight in another library's format comes with these two.
  const Parameter scales = optional_in("block_scales"), format = optional_in("format");

  table.add("dequantize", {in("blocks"), scales, format, out("weight")},
            [](const Context& context, const Arguments& args) {
              dequantize(context, frozen_weight_of(args, "blocks"), args.tensor("weight"));
            });

  table.add("quantized_embedding", {in("indices"), in("blocks"), scales, format, out("out")},
            [](const Context& context, const Arguments& args) {
              quantized_embedding(context, args.tensor("indices"), frozen_weight_of(args, "blocks"),
                                  args.tensor("out"));
            });

  table.add("nested_scales", {in("codes"), in("levels"), in("factors"), in("offset"), out("scales")},
            [](const Context& context, const Arguments& args) {
              nested_scales(context, args.tensor("codes"), args.tensor("levels"), args.tensor("factors"),
                            args.tensor("offset"), args.tensor("scales"));
            });

  table.add("quantized_grouped_mm", {in("input"), in("blocks"), scales, format, in("offsets"), out("out")},
            [](const Context& context, const Arguments& args) {
              quantized_grouped_mm(context, args.tensor("input"), frozen_weight_of(args, "blocks"),
                                   args.tensor("offsets"), args.tensor("out"));
            });

  table.add("quantized_grouped_mm_backward", {in("dout"), in("blocks"), scales, format, in("offsets"), out("dinput")},
            [](const Context& context, const Arguments& args) {
              quantized_grouped_mm_backward(context, args.tensor("dout"), frozen_weight_of(args, "blocks"),
                                            args.tensor("offsets"), args.tensor("dinput"));
            });

  table.add("frozen_linear", {in("input"), in("weight"), scales, format, optional_in("bias"), out("out")},
            [](const Context& context, const Arguments& args) {
              frozen_linear(context, args.tensor("input"), frozen_weight_of(args, "weight"), args.optional("bias"),
                            args.tensor("out"));
            });

  table.add("frozen_linear_backward", {in("dout"), in("weight"), scales, format, out("dinput")},
            [](const Context& context, const Arguments& args) {
              frozen_linear_backward(context, args.tensor("dout"), frozen_weight_of(args, "weight"),
                                     args.tensor("dinput"));
            });

  // The lists have an entry for each layer.
  table.add("frozen_layers",
            {in("input"), in("weights"), optional_in("block_scales"), optional_in("formats"), optional_in("biases"),
             optional_in("dropped"), in("downs"), in("ups"), in("scales"), out("hiddens"), optional_out("outs")},
            [](const Context& context, const Arguments& args) { call_frozen_layers(context, args); });

  table.add("frozen_layers_backward",
            {in("douts"), optional_in("input"), optional_in("function"), optional_in("gain"), in("weights"),
             optional_in("block_scales"), optional_in("formats"), optional_in("dropped"), in("downs"), in("ups"),
             in("scales"), in("hiddens"), optional_out("dinput"), optional_out("dgain"), optional_out("ddropped"),
             out("ddowns"), out("dups")},
            [](const Context& context, const Arguments& args) { call_frozen_layers_backward(context, args); });
}

}  // namespace imbrex::ops
