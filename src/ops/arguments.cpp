#include "ops/arguments.h"

namespace imbrex::ops {
namespace {

using Values = std::vector<Value>;

template <class T>
bool holds(const Value& value) {
  return std::holds_alternative<T>(value);
}

const char* kind_of(const Value& value) {
  if (holds<bool>(value)) return "a bool";
  if (holds<Index>(value)) return "an integer";
  if (holds<double>(value)) return "a float";
  if (holds<std::string>(value)) return "a string";
  if (holds<Tensor>(value)) return "a tensor";
  if (holds<Values>(value)) return "a list";
  return holds<BoundKernel>(value) ? "a kernel" : "nothing";
}

}  // namespace

void Arguments::fail(std::string_view name, const std::string& complaint) const {
  throw ArgumentError(std::string(called_.name) + ": " + std::string(name) + " " + complaint);
}

template <class T>
const T& Arguments::as(const Value& value, std::string_view name, const char* expected) const {
  if (!holds<T>(value)) fail(name, std::string("must be ") + expected + ", but got " + kind_of(value));
  return std::get<T>(value);
}

template <class Enum>
Enum Arguments::choice(const Value& chosen, std::string_view name,
                       std::initializer_list<std::pair<std::string_view, Enum>> choices) const {
  const auto& given = as<std::string>(chosen, name, "a string");
  for (const auto& choice : choices) {
    if (choice.first == given) return choice.second;
  }
  std::string known;
  for (const auto& choice : choices) known += (known.empty() ? "" : ", ") + std::string(choice.first);
  fail(name, "must be one of " + known + ", but is " + given);
}

const Tensor& Arguments::tensor(std::string_view name) const { return as<Tensor>(value(name), name, "a tensor"); }

Optional Arguments::optional(std::string_view name) const {
  const Value& given = value(name);
  return holds<std::monostate>(given) ? Optional() : as<Tensor>(given, name, "a tensor");
}

std::vector<Tensor> Arguments::tensors(std::string_view name) const {
  const char* expected = "a list of tensors";
  const auto& items = as<Values>(value(name), name, expected);
  std::vector<Tensor> found;
  found.reserve(items.size());
  for (const Value& item : items) found.push_back(as<Tensor>(item, name, expected));
  return found;
}

bool Arguments::flag(std::string_view name) const {
  const Value& given = value(name);
  return holds<Index>(given) ? std::get<Index>(given) != 0 : as<bool>(given, name, "a bool");
}

Index Arguments::integer(std::string_view name) const { return as<Index>(value(name), name, "an integer"); }

double Arguments::number(std::string_view name) const {
  const Value& given = value(name);
  if (holds<bool>(given)) return std::get<bool>(given) ? 1 : 0;
  return holds<Index>(given) ? static_cast<double>(std::get<Index>(given)) : as<double>(given, name, "a number");
}

std::size_t Arguments::length(std::string_view name) const { return as<Values>(value(name), name, "a list").size(); }

const Tensor* Arguments::tensor_in(std::string_view name, std::size_t place) const {
  const char* expected = "a list of optional tensors";
  const Value& given = value(name);
  if (holds<std::monostate>(given)) return nullptr;
  const Value& item = as<Values>(given, name, expected).at(place);
  return holds<std::monostate>(item) ? nullptr : &as<Tensor>(item, name, expected);
}

std::vector<double> Arguments::numbers(std::string_view name) const {
  const char* expected = "a list of numbers";
  const auto& items = as<Values>(value(name), name, expected);
  std::vector<double> found;
  found.reserve(items.size());
  for (const Value& item : items)
    found.push_back(holds<Index>(item) ? static_cast<double>(std::get<Index>(item)) : as<double>(item, name, expected));
  return found;
}

Dims Arguments::sizes(std::string_view name) const {
  const char* expected = "a list of integers";
  const auto& items = as<Values>(value(name), name, expected);
  if (items.size() > max_rank) fail(name, "must have at most " + std::to_string(max_rank) + " sizes");
  Dims found;
  for (const Value& item : items) found.insert(found.rank(), as<Index>(item, name, expected));
  return found;
}

BoundKernel Arguments::kernel(std::string_view name) const {
  const Value& given = value(name);
  return holds<std::monostate>(given) ? BoundKernel() : as<BoundKernel>(given, name, "a kernel");
}

Activation Arguments::activation(std::string_view name) const {
  return choice<Activation>(
      value(name), name,
      {{"gelu", Activation::gelu}, {"gelu_tanh", Activation::gelu_tanh}, {"silu", Activation::silu}});
}

Reduction Arguments::reduction(std::string_view name) const {
  return choice<Reduction>(value(name), name,
                           {{"none", Reduction::none}, {"mean", Reduction::mean}, {"sum", Reduction::sum}});
}

BlockFormat Arguments::block_format(std::string_view name, std::optional<std::size_t> place) const {
  if (!has(name)) return BlockFormat::own;
  const Value& given = place ? as<Values>(value(name), name, "a list of strings").at(*place) : value(name);
  if (as<std::string>(given, name, "a string").empty()) return BlockFormat::own;
  return choice<BlockFormat>(given, name,
                             {{"mxfp4", BlockFormat::mxfp4}, {"nf4", BlockFormat::nf4}, {"fp4", BlockFormat::fp4}});
}

}  // namespace imbrex::ops
