// Declares the entries of the operator table. Each family of operators has a file of them, table_FAMILY.cpp.
#pragma once

#include <algorithm>
#include <type_traits>

#include "ops/arguments.h"

namespace imbrex::ops {

// These declare parameters. An operator only reads an `in`, and writes to an `out`, which it may also read.
inline Parameter in(std::string_view name) { return {name, false, false}; }
inline Parameter optional_in(std::string_view name) { return {name, false, true}; }
inline Parameter out(std::string_view name) { return {name, true, false}; }
inline Parameter optional_out(std::string_view name) { return {name, true, true}; }

class Table {
 public:
  // `function` is a lambda without captures that takes the context and the arguments. It returns a Value, or nothing.
  template <class Function>
  void add(std::string_view name, std::vector<Parameter> parameters, Function function) {
    static const Function kept = function;  // Each lambda has a type of its own, and so a variable of its own.
    const auto call = [](const Context& context, const Arguments& args) { return result_of(kept, context, args); };
    operators.push_back({name, std::move(parameters), call});
  }

  // Returns an entry that was added before.
  Operator& operator[](std::string_view name) {
    return *std::find_if(operators.begin(), operators.end(), [&](const Operator& entry) { return entry.name == name; });
  }

  std::vector<Operator> operators;

 private:
  template <class Function>
  static Value result_of(const Function& function, const Context& context, const Arguments& args) {
    if constexpr (std::is_void_v<decltype(function(context, args))>) {
      function(context, args);
      return {};
    } else {
      return function(context, args);
    }
  }
};

void add_vector_operators(Table& table);
void add_linear_operators(Table& table);
void add_attention_operators(Table& table);
void add_routing_operators(Table& table);
void add_loss_operators(Table& table);
void add_optimizer_operators(Table& table);

}  // namespace imbrex::ops
