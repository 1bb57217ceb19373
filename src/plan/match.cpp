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

bool has_form_of(const ops::Value& form, const ops::Value& input) {
  const auto* tensor = std::get_if<Tensor>(&input);
  const auto* number = std::get_if<Index>(&input);
  if (const auto* expected = std::get_if<Tensor>(&form)) return tensor != nullptr && has_form(*tensor, *expected);
  if (const auto* expected = std::get_if<Index>(&form)) return number != nullptr && *number == *expected;
  return tensor != nullptr || std::holds_alternative<std::monostate>(form);
}

bool have_forms(const Inputs& inputs, const Inputs& forms) {
  return std::equal(forms.begin(), forms.end(), inputs.begin(), inputs.end(), has_form_of);
}

// Says whether the requirements hold, and each input is what the plan declares for these values of the variables.
bool inputs_fit(const Definition& definition, const Inputs& inputs, const std::vector<Index>& variables) try {
  for (const Requirement& requirement : definition.requirements) {
    if (!holds(requirement, variables)) return false;
  }
  return have_forms(inputs, input_forms(definition, variables));
} catch (const ArgumentError&) {
  return false;  // An expression overflows or divides by zero, so it equals nothing.
}

}  // namespace

Inputs input_forms(const Definition& definition, const std::vector<Index>& variables) {
  Inputs forms(definition.inputs.size());
  for (std::size_t place = 0; place < forms.size(); ++place) {
    const Input& input = definition.inputs[place];
    if (input.kind == Input::Kind::tensor) forms[place] = form_of(input.view, variables);
    if (input.kind == Input::Kind::number) forms[place] = input.number.value(variables);
    if (input.kind == Input::Kind::as_given) forms[place] = true;
  }
  return forms;
}

bool Layout::fits(const Inputs& inputs) const { return have_forms(inputs, input_forms_); }

std::shared_ptr<const Layout> Plan::match(const Inputs& inputs) const {
  std::shared_ptr<const Layout> last = std::atomic_load(&last_layout_);
  if (last && last->fits(inputs)) return last;
  if (auto earlier = std::atomic_load(&earlier_layout_); earlier && earlier->fits(inputs)) return earlier;
  std::optional<std::vector<Index>> variables = read_variables(*definition_, inputs);
  if (!variables || !inputs_fit(*definition_, inputs, *variables)) return nullptr;
  std::shared_ptr<const Layout> layout = std::make_shared<Layout>(Layout(definition_, std::move(*variables)));
  std::atomic_store(&earlier_layout_, std::move(last));
  std::atomic_store(&last_layout_, layout);
  return layout;
}

}  // namespace imbrex::plan
