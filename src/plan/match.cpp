// Reads a plan's variables from its inputs, and says whether those fit.
#include <algorithm>

#include "plan/definition.h"

namespace imbrex::plan {
namespace {

// Returns nothing if the number of inputs, or the kind or rank of one, is not what the plan declares.
std::optional<std::vector<Index>> read_variables(const Definition& definition, const Inputs& inputs) {
  if (inputs.size() != definition.inputs.size()) return {};
  std::vector<Index> variables(definition.variables.size());
  std::vector<bool> is_read(variables.size());
  const auto read = [&](const Size& size, Index value) {
    const std::optional<Index> number = size.lone_variable();
    if (!number || *number >= static_cast<Index>(variables.size()) || is_read[*number]) return;
    variables[*number] = value;
    is_read[*number] = true;
  };
  for (std::size_t place = 0; place < inputs.size(); ++place) {
    const Input& input = definition.inputs[place];
    if (input.kind == Input::Kind::number) {
      const auto* number = std::get_if<Index>(&inputs[place]);
      if (number == nullptr) return {};
      read(input.number, *number);
    } else if (input.kind == Input::Kind::tensor) {
      const auto* tensor = std::get_if<Tensor>(&inputs[place]);
      if (tensor == nullptr || tensor->rank() != static_cast<int>(input.view.sizes.size())) return {};
      for (int axis = 0; axis < tensor->rank(); ++axis) read(input.view.sizes[axis], tensor->sizes[axis]);
      for (int axis = 0; axis < tensor->rank(); ++axis) read(input.view.strides[axis], tensor->strides[axis]);
    }
  }
  const auto unread = std::find(is_read.begin(), is_read.end(), false);
  if (unread != is_read.end())
    fail("the variable " + definition.variables[unread - is_read.begin()].text() + " stands alone in no input");
  return variables;
}

bool holds(const Requirement& requirement, const std::vector<Index>& variables) {
  const Index a = requirement.a.value(variables), b = requirement.b.value(variables);
  switch (requirement.relation) {
    case Relation::equal: return a == b;
    case Relation::unequal: return a != b;
    case Relation::at_most: return a <= b;
    default: return a < b;
  }
}

bool fits(const Input& input, const ops::Value& value, const std::vector<Index>& variables) {
  const auto* tensor = std::get_if<Tensor>(&value);
  const auto* number = std::get_if<Index>(&value);
  switch (input.kind) {
    case Input::Kind::tensor: return tensor != nullptr && has_form(*tensor, form_of(input.view, variables));
    case Input::Kind::number: return number != nullptr && *number == input.number.value(variables);
    case Input::Kind::as_given: return tensor != nullptr;
    default: return true;
  }
}

}  // namespace

bool inputs_fit(const Definition& definition, const Inputs& inputs, const std::vector<Index>& variables) try {
  for (const Requirement& requirement : definition.requirements) {
    if (!holds(requirement, variables)) return false;
  }
  return std::equal(definition.inputs.begin(), definition.inputs.end(), inputs.begin(), inputs.end(),
                    [&](const Input& input, const ops::Value& value) { return fits(input, value, variables); });
} catch (const ArgumentError&) {
  return false;  // An expression overflows or divides by zero, so it equals nothing.
}

std::shared_ptr<const Layout> Plan::match(const Inputs& inputs) const {
  std::optional<std::vector<Index>> variables = read_variables(*definition_, inputs);
  if (!variables || !inputs_fit(*definition_, inputs, *variables)) return nullptr;
  std::shared_ptr<const Layout> layout = std::atomic_load(&last_layout_);
  if (layout && layout->variables() == *variables) return layout;
  layout = std::make_shared<Layout>(Layout(definition_, std::move(*variables)));
  std::atomic_store(&last_layout_, layout);
  return layout;
}

}  // namespace imbrex::plan
