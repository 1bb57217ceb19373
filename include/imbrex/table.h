// The operators of ops.h by name, with named arguments. Python's binding and plans both call them through this table.
#pragma once

#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "imbrex/compiled.h"

#pragma GCC visibility push(default)

namespace imbrex::ops {

// An argument or a result. One that is left out holds std::monostate, and an enumerator is given by its name.
struct Value : std::variant<std::monostate, bool, Index, double, std::string, Tensor, std::vector<Value>, BoundKernel> {
  using variant::variant;
};

struct Parameter {
  std::string_view name;
  bool is_written = false;  // The operator writes to the tensor, or to the tensors of the list.
  bool is_optional = false;
  bool is_on_host = false;  // The tensors are in the host's memory even when the call is for a GPU.
};

class Arguments;

struct Operator {
  std::string_view name;
  std::vector<Parameter> parameters;
  Value (*function)(const Context& context, const Arguments& arguments);

  // It computes each row of "out" from that row of these parameters alone, unless it is given a "seed".
  std::vector<std::string_view> row_parameters = {};
  bool takes_pending_input = false;  // Its "input" may be left for it to compute, as `PendingRows` describes.

  // Returns a parameter's place in `parameters`. Throws ArgumentError if there is none of that name.
  std::size_t place_of(std::string_view parameter) const;

  // Takes a value for each parameter, in their order.
  Value call(const Context& context, const std::vector<Value>& values) const;
};

const std::vector<Operator>& all_operators();

// Throws ArgumentError if there is none of that name.
const Operator& operator_named(std::string_view name);

}  // namespace imbrex::ops

#pragma GCC visibility pop
