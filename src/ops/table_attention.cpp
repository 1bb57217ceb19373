// Holds the table's entries for attention and the delta rule.
#include "ops/attention_sinks.h"
#include "ops/table.h"

namespace imbrex::ops {
namespace {

Attention attention_of(const Arguments& args) {
  Attention problem{args.tensor("query"), args.tensor("key"), args.tensor("value"), args.optional("mask")};
  problem.scale = args.single("scale");
  problem.causal = args.flag("causal");
  problem.grouped = args.flag("grouped");
  problem.dropout = {args.number("p"), args.optional("seed")};
  problem.modifier = args.kernel("modifier");
  problem.places = args.optional("places");
  return problem;
}

DeltaRule delta_rule_of(const Arguments& args) {
  return {args.tensor("query"),           args.tensor("key"),     args.tensor("decay"), args.tensor("beta"),
          args.optional("initial_state"), args.tensor("residual")};
}

}  // namespace

void add_attention_operators(Table& table) {
  table.add(
      "attention",
      {in("query"), in("key"), in("value"), optional_in("mask"), in("scale"), in("causal"), in("grouped"), in("p"),
       optional_in("seed"), optional_in("modifier"), optional_in("places"), out("out"), out("statistics")},
      [](const Context& context, const Arguments& args) {
        attention(context, attention_of(args), args.tensor("out"), args.tensor("statistics"));
      });

  table.add("attention_backward",
            {in("query"), in("key"), in("value"), optional_in("mask"), in("scale"), in("causal"), in("grouped"),
             in("p"), optional_in("seed"), optional_in("modifier"), optional_in("places"), in("out"), in("statistics"),
             in("dout"), out("dquery"), out("dkey"), out("dvalue"), optional_out("dmask")},
            [](const Context& context, const Arguments& args) {
              const AttentionGradients gradients{args.tensor("dquery"), args.tensor("dkey"), args.tensor("dvalue"),
                                                 args.optional("dmask")};
              attention_backward(context, attention_of(args), args.tensor("out"), args.tensor("statistics"),
                                 args.tensor("dout"), gradients);
            });

  table.add("apply_sinks", {in("statistics"), in("sinks"), out("out")},
            [](const Context& context, const Arguments& args) {
              apply_sinks(context, args.tensor("statistics"), args.tensor("sinks"), args.tensor("out"));
            });

  table.add("delta_rule",
            {in("query"), in("key"), in("decay"), in("beta"), optional_in("initial_state"), in("value"),
             out("residual"), out("out"), out("final_state")},
            [](const Context& context, const Arguments& args) {
              delta_rule(context, delta_rule_of(args), args.tensor("value"), args.tensor("out"),
                         args.tensor("final_state"));
            });

  table.add("delta_rule_backward",
            {in("query"), in("key"), in("decay"), in("beta"), optional_in("initial_state"), in("residual"), in("dout"),
             optional_in("dfinal_state"), out("dquery"), out("dkey"), out("ddelta"), out("dinitial_state")},
            [](const Context& context, const Arguments& args) {
              const DeltaRuleGradients gradients{args.tensor("dquery"), args.tensor("dkey"), args.tensor("ddelta"),
                                                 args.tensor("dinitial_state")};
              delta_rule_backward(context, delta_rule_of(args), args.tensor("dout"), args.optional("dfinal_state"),
                                  gradients);
            });
}

}  // namespace imbrex::ops
