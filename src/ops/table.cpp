#include "ops/table.h"

#include <algorithm>

namespace imbrex::ops {
namespace {

// A plan may run one of the first operators inside one of the second. pending_rows.h says how.
void allow_pending_inputs(Table& table) {
  table["activate"].row_parameters = {"input", "gain", "out"};
  table["norm"].row_parameters = {"input", "mean", "rstd", "out"};
  table["add_norm"].row_parameters = {"input", "residual", "mean", "rstd", "total", "out"};
  for (const char* name : {"linear", "projections", "linear_activate", "frozen_linear", "frozen_layers"})
    table[name].takes_pending_input = true;
}

std::vector<Operator> sorted_operators() {
  Table table;
  add_vector_operators(table);
  add_linear_operators(table);
  add_attention_operators(table);
  add_routing_operators(table);
  add_loss_operators(table);
  add_optimizer_operators(table);
  allow_pending_inputs(table);
  std::sort(table.operators.begin(), table.operators.end(),
            [](const Operator& a, const Operator& b) { return a.name < b.name; });
  return std::move(table.operators);
}

}  // namespace

std::size_t Operator::place_of(std::string_view parameter) const {
  // An entry's function mostly asks with the very literal that declared the parameter, so no character has to be read.
  for (std::size_t place = 0; place < parameters.size(); ++place) {
    const std::string_view declared = parameters[place].name;
    if (declared.data() == parameter.data() && declared.size() == parameter.size()) return place;
  }
  for (std::size_t place = 0; place < parameters.size(); ++place) {
    if (parameters[place].name == parameter) return place;
  }
  throw ArgumentError(std::string(name) + ": there is no parameter " + std::string(parameter));
}

Value Operator::call(const Context& context, const std::vector<Value>& values) const {
  if (values.size() != parameters.size()) {
    throw ArgumentError(std::string(name) + ": it takes " + std::to_string(parameters.size()) + " arguments, but got " +
                        std::to_string(values.size()));
  }
  const Arguments arguments(*this, values);
  for (std::size_t place = 0; place < values.size(); ++place) {
    if (!parameters[place].is_optional && std::holds_alternative<std::monostate>(values[place]))
      arguments.fail(parameters[place].name, "is missing");
  }
  return function(context, arguments);
}

const std::vector<Operator>& all_operators() {
  static const std::vector<Operator> operators = sorted_operators();
  return operators;
}

const Operator& operator_named(std::string_view name) {
  const std::vector<Operator>& operators = all_operators();
  const auto found = std::lower_bound(operators.begin(), operators.end(), name,
                                      [](const Operator& entry, std::string_view key) { return entry.name < key; });
  if (found == operators.end() || found->name != name) throw ArgumentError("there is no operator " + std::string(name));
  return *found;
}

}  // namespace imbrex::ops
