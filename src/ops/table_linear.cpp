// Holds the table's entries for matmuls and linear layers.
#include "ops/table.h"

namespace imbrex::ops {
namespace {

LinearGradients gradients_of(const Arguments& args) {
  return {args.optional("dinput"), args.optional("dweight"), args.optional("dbias")};
}

Lora lora_of(const Arguments& args) {
  return {args.optional("dropped"), args.tensor("down"), args.tensor("up"), args.tensor("hidden")};
}

// A layer whose result is left out is not computed.
std::vector<Projection> projections_of(const Arguments& args) {
  const std::vector<Optional> weights = args.optionals("weights"), biases = args.optionals("biases");
  const std::vector<Optional> outs = args.optionals("outs");
  if (biases.size() != weights.size()) args.fail("biases", "must be as long as weights");
  if (outs.size() != weights.size()) args.fail("outs", "must be as long as weights");
  std::vector<Projection> layers;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const Optional &weight = weights[i], &result = outs[i];
    if (!result) continue;
    if (!weight) args.fail("weights", "must have a tensor for each of outs");
    layers.push_back({*weight, biases[i], *result});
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

  table.add("linear_activate",
            {in("input"), in("weight"), optional_in("bias"), in("function"), out("out"), out("activated")},
            [](const Context& context, const Arguments& args) {
              linear_activate(context, args.tensor("input"), args.tensor("weight"), args.optional("bias"),
                              args.activation("function"), args.tensor("out"), args.tensor("activated"));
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

  table.add("dequantize", {in("blocks"), out("weight")}, [](const Context& context, const Arguments& args) {
    dequantize(context, args.tensor("blocks"), args.tensor("weight"));
  });

  table.add("frozen_linear", {in("input"), in("weight"), optional_in("bias"), out("out")},
            [](const Context& context, const Arguments& args) {
              frozen_linear(context, args.tensor("input"), args.tensor("weight"), args.optional("bias"),
                            args.tensor("out"));
            });

  table.add("frozen_linear_backward", {in("dout"), in("weight"), out("dinput")},
            [](const Context& context, const Arguments& args) {
              frozen_linear_backward(context, args.tensor("dout"), args.tensor("weight"), args.tensor("dinput"));
            });

  table.add("lora_linear",
            {in("input"), in("weight"), optional_in("bias"), optional_in("dropped"), in("down"), in("up"),
             out("hidden"), optional_out("out")},
            [](const Context& context, const Arguments& args) {
              lora_linear(context, args.tensor("input"), args.tensor("weight"), args.optional("bias"), lora_of(args),
                          args.optional("out"));
            });

  table.add("lora_linear_backward",
            {in("dout"), in("input"), in("weight"), optional_in("dropped"), in("down"), in("up"), in("hidden"),
             optional_out("dinput"), optional_out("ddropped"), out("ddown"), out("dup")},
            [](const Context& context, const Arguments& args) {
              const LoraGradients gradients{args.optional("dinput"), args.optional("ddropped"), args.tensor("ddown"),
                                            args.tensor("dup")};
              lora_linear_backward(context, args.tensor("dout"), args.tensor("input"), args.tensor("weight"),
                                   lora_of(args), gradients);
            });
}

}  // namespace imbrex::ops
