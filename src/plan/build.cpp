// Builds a plan, and checks all that does not depend on the variables' values.
#include <algorithm>

#include "plan/definition.h"

namespace imbrex::plan {
namespace {

using Role = Buffer::Role;

void check_form(const View& view) {
  name_of(view.dtype);  // It throws for a type that a plan does not know.
  if (view.sizes.size() != view.strides.size()) fail("a view must have as many strides as sizes");
  if (view.sizes.size() > max_rank) fail("a view may have at most " + std::to_string(max_rank) + " dimensions");
}

View as_given(Role role, std::size_t number) { return {{role, number}, float32, 0, {}, {}, true}; }

// Says whether the plan has the view's buffer, and knows as much of its form as the view does.
bool has_buffer_of(const Definition& definition, const View& view) {
  const std::size_t number = view.buffer.number;
  switch (view.buffer.role) {
    case Role::input:
      return number < definition.inputs.size() &&
             definition.inputs[number].kind == (view.is_as_given ? Input::Kind::as_given : Input::Kind::tensor);
    case Role::output:
      return number < definition.outputs.size() && definition.outputs[number].view.is_as_given == view.is_as_given;
    default: return number < definition.temporaries.size() && !view.is_as_given;
  }
}

// Says whether a step could run inside the next, if their tensors turn out to suit. Only a narrow matmul gains by it.
bool may_feed(const Step& producer, const Step& consumer) {
  if (producer.callee == nullptr || producer.callee->row_parameters.empty()) return false;
  if (consumer.callee == nullptr || !consumer.callee->takes_pending_input) return false;
  const auto* result = std::get_if<View>(&producer.arguments[producer.callee->place_of("out")].value);
  const auto* input = std::get_if<View>(&consumer.arguments[consumer.callee->place_of("input")].value);
  return consumer.precision != Precision::highest && result != nullptr && input != nullptr &&
         result->buffer.role == input->buffer.role && result->buffer.number == input->buffer.number;
}

// Also extends the lifetimes of the step's temporaries to it.
void add_step(Definition& definition, Step step) {
  for_each_view(step.arguments, [&](const View& view) {
    check_form(view);
    if (!has_buffer_of(definition, view)) fail(step.name + " takes " + text_of(view) + ", which is of another plan");
  });
  const auto use = [&](const View& view) {
    if (view.buffer.role != Role::temporary) return;
    Temporary& temporary = definition.temporaries[view.buffer.number];
    temporary.last_step = definition.steps.size();
    if (!std::exchange(temporary.is_used, true)) temporary.first_step = temporary.last_step;
  };
  for_each_view(step.arguments, use);
  if (!definition.steps.empty() && may_feed(definition.steps.back(), step)) {
    definition.steps.back().feeds_next = true;
    for_each_view(definition.steps.back().arguments, use);
  }
  definition.steps.push_back(std::move(step));
}

bool is_left_out(const Argument& argument) { return std::holds_alternative<std::monostate>(argument.value); }

}  // namespace

Plan::Plan() : definition_(std::make_shared<Definition>()) {}

Definition& Plan::editable() {
  if (std::atomic_load(&last_layout_)) fail("it cannot change once it has matched");
  return *definition_;
}

Size Plan::variable(std::string name) {
  Sizes& variables = editable().variables;
  if (name.empty()) name = "s" + std::to_string(variables.size());
  return variables.emplace_back(Size::variable(static_cast<Index>(variables.size()), std::move(name)));
}

void Plan::require(const Size& a, Relation relation, const Size& b) {
  editable().requirements.push_back({a, relation, b});
}

View Plan::input_tensor(DType dtype, const Sizes& sizes, const Sizes& strides) {
  std::vector<Input>& inputs = editable().inputs;
  View view{{Role::input, inputs.size()}, dtype, 0, sizes, strides};
  check_form(view);
  inputs.push_back({Input::Kind::tensor, view});
  return view;
}

void Plan::input_number(const Size& number) { editable().inputs.push_back({Input::Kind::number, {}, number}); }

View Plan::input_as_given() {
  std::vector<Input>& inputs = editable().inputs;
  inputs.push_back({Input::Kind::as_given, as_given(Role::input, inputs.size())});
  return inputs.back().view;
}

void Plan::input_ignored() { editable().inputs.push_back({Input::Kind::ignored, {}}); }

Buffer Plan::temporary(const Size& bytes) {
  std::vector<Temporary>& temporaries = editable().temporaries;
  temporaries.push_back({bytes});
  return {Role::temporary, temporaries.size() - 1};
}

View Plan::temporary(DType dtype, const Sizes& sizes) {
  const Sizes strides = contiguous_strides(sizes);
  const Size elements = sizes.empty() ? Size(1) : strides[0] * sizes[0];
  return {temporary(element_bytes(dtype) * elements), dtype, 0, sizes, strides};
}

View Plan::output(DType dtype, const Sizes& sizes, const Sizes& strides, bool is_gradient) {
  std::vector<Output>& outputs = editable().outputs;
  View view{{Role::output, outputs.size()}, dtype, 0, sizes, strides};
  check_form(view);
  outputs.push_back({view, is_gradient});
  return view;
}

void Plan::step(std::string_view name, const NamedArguments& arguments, Precision precision, NumberFormat fp8) {
  const ops::Operator& callee = ops::operator_named(name);
  Step step{Step::Kind::call, std::string(name), {}, &callee, precision, fp8};
  step.arguments.resize(callee.parameters.size());
  for (const auto& named : arguments) {
    Argument& argument = step.arguments[callee.place_of(named.first)];
    if (!is_left_out(argument)) fail(step.name + " is given " + named.first + " twice");
    argument = named.second;
  }
  for (std::size_t place = 0; place < callee.parameters.size(); ++place) {
    const ops::Parameter& parameter = callee.parameters[place];
    if (!parameter.is_optional && is_left_out(step.arguments[place]))
      fail(step.name + " needs " + std::string(parameter.name));
  }
  add_step(editable(), std::move(step));
}

View Plan::keep_input(const View& input, const std::vector<View>& weights, Precision precision) {
  if (weights.empty()) fail("keep_input needs a weight");
  Definition& definition = editable();
  const std::size_t output = definition.outputs.size();
  Step step{Step::Kind::keep_input, "keep_input", {}, nullptr, precision, NumberFormat::float32, output};
  step.arguments.emplace_back(input);
  step.arguments.insert(step.arguments.end(), weights.begin(), weights.end());
  add_step(definition, std::move(step));
  definition.outputs.push_back({as_given(Role::output, output)});
  return definition.outputs.back().view;
}

void Plan::foreign_step(std::string label, std::vector<Argument> arguments) {
  Definition& definition = editable();
  Step step{Step::Kind::foreign, std::move(label), std::move(arguments)};
  step.number = std::count_if(definition.steps.begin(), definition.steps.end(),
                              [](const Step& earlier) { return earlier.kind == Step::Kind::foreign; });
  add_step(definition, std::move(step));
}

std::size_t Plan::step_count() const { return definition_->steps.size(); }

}  // namespace imbrex::plan
