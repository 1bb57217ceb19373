// Holds the table's entries for cross-entropy, alone or fused with the output layer.
#include "ops/table.h"

namespace imbrex::ops {
namespace {

CrossEntropy loss_of(const Arguments& args) {
  return {args.tensor("input"),         args.tensor("target"),          args.optional("class_weight"),
          args.integer("ignore_index"), args.single("label_smoothing"), args.reduction("reduction")};
}

LinearCrossEntropy fused_loss_of(const Arguments& args) {
  return {loss_of(args), args.tensor("weight"), args.optional("bias"), args.single("soft_cap")};
}

LinearGradients gradients_of(const Arguments& args) {
  return {args.optional("dinput"), args.optional("dweight"), args.optional("dbias")};
}

}  // namespace

void add_loss_operators(Table& table) {
  table.add("cross_entropy",
            {in("input"), in("target"), optional_in("class_weight"), in("ignore_index"), in("label_smoothing"),
             in("reduction"), out("loss"), out("statistics")},
            [](const Context& context, const Arguments& args) {
              cross_entropy(context, loss_of(args), args.tensor("loss"), args.tensor("statistics"));
            });

  table.add("cross_entropy_backward",
            {in("input"), in("target"), optional_in("class_weight"), in("ignore_index"), in("label_smoothing"),
             in("reduction"), in("statistics"), in("dloss"), out("dinput")},
            [](const Context& context, const Arguments& args) {
              cross_entropy_backward(context, loss_of(args), args.tensor("statistics"), args.tensor("dloss"),
                                     args.tensor("dinput"));
            });

  table.add("linear_cross_entropy",
            {in("input"), in("target"), optional_in("class_weight"), in("ignore_index"), in("label_smoothing"),
             in("reduction"), in("weight"), optional_in("bias"), in("soft_cap"), out("loss"), out("statistics")},
            [](const Context& context, const Arguments& args) {
              linear_cross_entropy(context, fused_loss_of(args), args.tensor("loss"), args.tensor("statistics"));
            });

  table.add("linear_cross_entropy_backward",
            {in("input"), in("target"), optional_in("class_weight"), in("ignore_index"), in("label_smoothing"),
             in("reduction"), in("weight"), optional_in("bias"), in("soft_cap"), in("statistics"), in("dloss"),
             optional_out("dinput"), optional_out("dweight"), optional_out("dbias")},
            [](const Context& context, const Arguments& args) {
              linear_cross_entropy_backward(context, fused_loss_of(args), args.tensor("statistics"),
                                            args.tensor("dloss"), gradients_of(args));
            });

  table.add("linear_cross_entropy_with_gradients",
            {in("input"), in("target"), optional_in("class_weight"), in("ignore_index"), in("label_smoothing"),
             in("reduction"), in("weight"), optional_in("bias"), in("soft_cap"), out("loss"), out("statistics"),
             optional_out("dinput"), optional_out("dweight"), optional_out("dbias")},
            [](const Context& context, const Arguments& args) {
              linear_cross_entropy_with_gradients(context, fused_loss_of(args), args.tensor("loss"),
                                                  args.tensor("statistics"), gradients_of(args));
            });
}

}  // namespace imbrex::ops
