// Holds the table's entries for the operators that work on elements or on rows.
#include "ops/table.h"

namespace imbrex::ops {
namespace {

Activated activated_of(const Arguments& args) {
  return {args.activation("function"), args.tensor("input"), args.optional("gain")};
}

Dropout dropout_of(const Arguments& args) {
  return {args.number("p"), args.optional("seed"), args.optional("skipped_rows")};
}

Norm norm_of(const Arguments& args, const Optional& bias) {
  return {args.tensor("input"),   args.sizes("shape"),  args.optional("weight"), bias,
          args.single("epsilon"), args.flag("centred"), args.tensor("mean"),     args.tensor("rstd")};
}

int axis_of(const Arguments& args) {
  const Index axis = args.integer("axis");
  if (axis != static_cast<int>(axis)) args.fail("axis", "must fit in 32 bits");
  return static_cast<int>(axis);
}

}  // namespace

void add_vector_operators(Table& table) {
  table.add("copy", {in("input"), out("out")}, [](const Context& context, const Arguments& args) {
    copy(context, args.tensor("input"), args.tensor("out"));
  });

  table.add("add", {in("input"), in("other"), in("alpha"), out("out")},
            [](const Context& context, const Arguments& args) {
              add(context, args.tensor("input"), args.tensor("other"), args.single("alpha"), args.tensor("out"));
            });

  table.add("mul", {in("input"), in("other"), out("out")}, [](const Context& context, const Arguments& args) {
    mul(context, args.tensor("input"), args.tensor("other"), args.tensor("out"));
  });

  table.add("sum", {in("input"), out("out")}, [](const Context& context, const Arguments& args) {
    sum(context, args.tensor("input"), args.tensor("out"));
  });

  table.add(
      "activate", {in("function"), in("input"), optional_in("gain"), out("out")},
      [](const Context& context, const Arguments& args) { activate(context, activated_of(args), args.tensor("out")); });

  table.add("activate_backward",
            {in("function"), in("input"), optional_in("gain"), in("dout"), out("dinput"), optional_out("dgain")},
            [](const Context& context, const Arguments& args) {
              activate_backward(context, activated_of(args), args.tensor("dout"), args.tensor("dinput"),
                                args.optional("dgain"));
            });

  table.add("dropout", {in("input"), in("p"), optional_in("seed"), optional_in("skipped_rows"), out("out")},
            [](const Context& context, const Arguments& args) {
              dropout(context, args.tensor("input"), dropout_of(args), args.tensor("out"));
            });

  table.add("rotary", {in("input"), in("cos"), in("sin"), in("transposed"), out("out")},
            [](const Context& context, const Arguments& args) {
              rotary(context, args.tensor("input"), args.tensor("cos"), args.tensor("sin"), args.flag("transposed"),
                     args.tensor("out"));
            });

  table.add("formula", {in("inputs"), in("steps"), in("sizes"), out("out")},
            [](const Context& context, const Arguments& args) {
              evaluate_formula(context, args.tensors("inputs"), args.tensor("steps"), args.sizes("sizes"),
                               args.tensor("out"));
            });

  table.add("embedding", {in("indices"), in("weight"), out("out")}, [](const Context& context, const Arguments& args) {
    embedding(context, args.tensor("indices"), args.tensor("weight"), args.tensor("out"));
  });

  table.add("embedding_backward", {in("dout"), in("indices"), in("padding_index"), out("dweight")},
            [](const Context& context, const Arguments& args) {
              embedding_backward(context, args.tensor("dout"), args.tensor("indices"), args.integer("padding_index"),
                                 args.tensor("dweight"));
            });

  table.add("gather_rows", {in("input"), in("indices"), out("out")}, [](const Context& context, const Arguments& args) {
    gather_rows(context, args.tensor("input"), args.tensor("indices"), args.tensor("out"));
  });

  table.add("find_nonzero_rows", {in("input"), out("flags")}, [](const Context& context, const Arguments& args) {
    find_nonzero_rows(context, args.tensor("input"), args.tensor("flags"));
  });

  table.add("depthwise_conv", {in("input"), in("weight"), optional_in("bias"), in("padding"), out("out")},
            [](const Context& context, const Arguments& args) {
              depthwise_conv(context, args.tensor("input"), args.tensor("weight"), args.optional("bias"),
                             args.integer("padding"), args.tensor("out"));
            });

  table.add("depthwise_conv_backward", {in("dout"), in("input"), in("padding"), out("dweight")},
            [](const Context& context, const Arguments& args) {
              depthwise_conv_backward(context, args.tensor("dout"), args.tensor("input"), args.integer("padding"),
                                      args.tensor("dweight"));
            });

  table.add("norm",
            {in("input"), in("shape"), optional_in("weight"), optional_in("bias"), in("epsilon"), in("centred"),
             out("mean"), out("rstd"), out("out")},
            [](const Context& context, const Arguments& args) {
              norm(context, norm_of(args, args.optional("bias")), args.tensor("out"));
            });

  table.add("add_norm",
            {in("input"), in("shape"), optional_in("weight"), optional_in("bias"), in("epsilon"), in("centred"),
             in("p"), optional_in("seed"), optional_in("skipped_rows"), in("residual"), out("mean"), out("rstd"),
             optional_out("total"), out("out")},
            [](const Context& context, const Arguments& args) {
              add_norm(context, norm_of(args, args.optional("bias")), dropout_of(args), args.tensor("residual"),
                       args.optional("total"), args.tensor("out"));
            });

  table.add("norm_backward",
            {in("input"), in("shape"), optional_in("weight"), in("epsilon"), in("centred"), in("mean"), in("rstd"),
             in("p"), optional_in("seed"), optional_in("skipped_rows"), in("dout"), optional_in("dskip"),
             optional_out("dinput"), optional_out("ddropped"), optional_out("dweight"), optional_out("dbias")},
            [](const Context& context, const Arguments& args) {
              const NormGradients gradients{args.optional("dinput"), args.optional("ddropped"),
                                            args.optional("dweight"), args.optional("dbias")};
              norm_backward(context, norm_of(args, {}), dropout_of(args), args.tensor("dout"), args.optional("dskip"),
                            gradients);
            });

  table.add("softmax", {in("input"), in("axis"), out("out")}, [](const Context& context, const Arguments& args) {
    softmax(context, args.tensor("input"), axis_of(args), args.tensor("out"));
  });

  table.add("softmax_backward", {in("dout"), in("out"), in("axis"), out("dinput")},
            [](const Context& context, const Arguments& args) {
              softmax_backward(context, args.tensor("dout"), args.tensor("out"), axis_of(args), args.tensor("dinput"));
            });
}

}  // namespace imbrex::ops
