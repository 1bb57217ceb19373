#include "plan/calls.h"

namespace imbrex::plan {
namespace {

using Values = std::vector<ops::Value>;

void add_view(const Layout& layout, const View& view, ops::Value& value, std::vector<Calls::Place>& places) {
  Tensor& tensor = value.emplace<Tensor>(view.is_as_given ? Tensor() : form_of(view, layout.variables()));
  Index offset = view.is_as_given || tensor.elements() == 0 ? 0 : layout.value(view.byte_offset);
  if (view.buffer.role == Buffer::Role::temporary) offset += layout.offset_in_arena(view.buffer);
  places.push_back({&tensor, view.buffer, offset, view.is_as_given});
}

// The list gets its whole length first, since the places point into it.
void evaluate(const Layout& layout, const std::vector<Argument>& arguments, Values& values,
              std::vector<Calls::Place>& places) {
  values.resize(arguments.size());
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const auto& argument = arguments[i].value;
    if (const auto* view = std::get_if<View>(&argument)) add_view(layout, *view, values[i], places);
    if (const auto* size = std::get_if<Size>(&argument)) values[i] = layout.value(*size);
    if (const auto* flag = std::get_if<bool>(&argument)) values[i] = *flag;
    if (const auto* number = std::get_if<double>(&argument)) values[i] = *number;
    if (const auto* name = std::get_if<std::string>(&argument)) values[i] = *name;
    if (const auto* list = std::get_if<std::vector<Argument>>(&argument))
      evaluate(layout, *list, values[i].emplace<Values>(), places);
  }
}

}  // namespace

Calls::Calls(const Definition& definition, const Layout& layout) : calls_(definition.steps.size()) {
  for (std::size_t step = 0; step < calls_.size(); ++step) {
    const std::vector<Argument>& arguments = definition.steps[step].arguments;
    calls_[step].places.reserve(arguments.size());
    evaluate(layout, arguments, calls_[step].values, calls_[step].places);
  }
}

}  // namespace imbrex::plan
