// Gives an entry of the operator table its arguments by name, with their types checked.
#pragma once

#include <initializer_list>
#include <utility>

#include "imbrex/ops.h"
#include "imbrex/table.h"

namespace imbrex::ops {

// Every accessor throws an ArgumentError that names the operator and the parameter if the value has another type.
class Arguments {
 public:
  Arguments(const Operator& called, const std::vector<Value>& values) : called_(called), values_(values) {}

  const Tensor& tensor(std::string_view name) const;
  Optional optional(std::string_view name) const;
  std::vector<Tensor> tensors(std::string_view name) const;

  // These read a list without copying it. The tensor is null if it is left out, or if the whole list is.
  std::size_t length(std::string_view name) const;
  const Tensor* tensor_in(std::string_view name, std::size_t place) const;

  bool flag(std::string_view name) const;  // An integer counts as true unless it is zero.
  Index integer(std::string_view name) const;
  double number(std::string_view name) const;  // An integer is a number too.
  float single(std::string_view name) const { return static_cast<float>(number(name)); }
  std::vector<double> numbers(std::string_view name) const;
  Dims sizes(std::string_view name) const;
  BoundKernel kernel(std::string_view name) const;  // It is empty if the argument is left out.

  bool has(std::string_view name) const { return !std::holds_alternative<std::monostate>(value(name)); }
  Activation activation(std::string_view name) const;
  Reduction reduction(std::string_view name) const;

  // It reads an entry of a list if it is given a place. A format that is left out or empty is imbrex's own.
  BlockFormat block_format(std::string_view name, std::optional<std::size_t> place = {}) const;

  [[noreturn]] void fail(std::string_view name, const std::string& complaint) const;

 private:
  const Value& value(std::string_view name) const { return values_[called_.place_of(name)]; }

  template <class T>
  const T& as(const Value& value, std::string_view name, const char* expected) const;

  template <class Enum>
  Enum choice(const Value& chosen, std::string_view name,
              std::initializer_list<std::pair<std::string_view, Enum>> choices) const;

  const Operator& called_;
  const std::vector<Value>& values_;
};

}  // namespace imbrex::ops
