// Holds the table's entries for the bookkeeping that sends tokens to experts.
#include "ops/routing.h"
#include "ops/table.h"

namespace imbrex::ops {

void add_routing_operators(Table& table) {
  table.add("sort_indices", {in("input"), in("stable"), out("out"), out("order")},
            [](const Context& context, const Arguments& args) {
              sort_indices(context, args.tensor("input"), args.flag("stable"), args.tensor("out"),
                           args.tensor("order"));
            });

  table.add("floor_divide_indices", {in("input"), in("divisor"), out("out")},
            [](const Context& context, const Arguments& args) {
              floor_divide_indices(context, args.tensor("input"), args.integer("divisor"), args.tensor("out"));
            });

  table.add("indices_to_float", {in("input"), out("out")}, [](const Context& context, const Arguments& args) {
    indices_to_float(context, args.tensor("input"), args.tensor("out"));
  });

  table.add("histogram", {in("input"), in("low"), in("high"), out("out")},
            [](const Context& context, const Arguments& args) {
              histogram(context, args.tensor("input"), args.single("low"), args.single("high"), args.tensor("out"));
            });

  table.add("accumulate_counts", {in("input"), out("out")}, [](const Context& context, const Arguments& args) {
    accumulate_counts(context, args.tensor("input"), args.tensor("out"));
  });

  table.add("index_rows", {in("input"), in("indices"), out("out")}, [](const Context& context, const Arguments& args) {
    index_rows(context, args.tensor("input"), args.tensor("indices"), args.tensor("out"));
  });

  table.add("index_copy_rows", {in("input"), in("indices"), out("out")},
            [](const Context& context, const Arguments& args) {
              index_copy_rows(context, args.tensor("input"), args.tensor("indices"), args.tensor("out"));
            });
}

}  // namespace imbrex::ops
