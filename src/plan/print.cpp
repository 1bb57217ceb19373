// Writes a plan as text. A view reads as `t3+128:float32[s0, 16]/[48, 1]`: its buffer and byte offset, its type and
// sizes, and its strides. An offset of zero and contiguous strides are left out.
#include <sstream>

#include "plan/definition.h"

namespace imbrex::plan {
namespace {

using plan::text_of;  // The overloads below would hide those for buffers and views.

void append(std::string& list, const std::string& item) { list += (list.empty() ? "" : ", ") + item; }

std::string text_of(const Sizes& sizes) {
  std::string list;
  for (const Size& size : sizes) append(list, size.text());
  return "[" + list + "]";
}

std::string text_of(const Argument& argument) {
  if (const auto* view = std::get_if<View>(&argument.value)) return text_of(*view);
  if (const auto* size = std::get_if<Size>(&argument.value)) return size->text();
  if (const auto* flag = std::get_if<bool>(&argument.value)) return *flag ? "true" : "false";
  if (const auto* name = std::get_if<std::string>(&argument.value)) return *name;
  if (const auto* number = std::get_if<double>(&argument.value)) {
    std::ostringstream text;
    text << *number;
    return text.str();
  }
  const auto* elements = std::get_if<std::vector<Argument>>(&argument.value);
  if (elements == nullptr) return "none";
  std::string list;
  for (const Argument& element : *elements) append(list, text_of(element));
  return "[" + list + "]";
}

std::string text_of(const Input& input, std::size_t number) {
  const std::string name = text_of(Buffer{Buffer::Role::input, number});
  switch (input.kind) {
    case Input::Kind::tensor: return text_of(input.view);
    case Input::Kind::number: return name + " = " + input.number.text();
    case Input::Kind::as_given: return name + ", as given";
    default: return name + ", ignored";
  }
}

std::string text_of(const Requirement& requirement) {
  constexpr const char* relations[] = {" == ", " != ", " <= ", " < "};
  return requirement.a.text() + relations[static_cast<int>(requirement.relation)] + requirement.b.text();
}

std::string text_of(const Output& output) {
  return text_of(output.view) + (output.view.is_as_given ? ", kept" : output.is_gradient ? ", gradient" : "");
}

std::string text_of(const Temporary& temporary, std::size_t number) {
  const std::string lifetime = std::to_string(temporary.first_step) + " to " + std::to_string(temporary.last_step);
  return text_of(Buffer{Buffer::Role::temporary, number}) + ", " + temporary.bytes.text() + " bytes, " +
         (temporary.is_used ? "steps " + lifetime : "unused");
}

std::string precision_of(const Step& step) {
  if (step.fp8 != NumberFormat::float32) return step.fp8 == NumberFormat::e4m3 ? " at e4m3" : " at e5m2";
  return step.precision == Precision::int8 ? " at int8" : step.precision == Precision::high ? " at high" : "";
}

// What a step writes follows an arrow.
std::string text_of(const Step& step) {
  std::string read, written;
  for (std::size_t place = 0; place < step.arguments.size(); ++place) {
    const Argument& argument = step.arguments[place];
    if (step.kind != Step::Kind::call) {
      append(read, text_of(argument));
    } else if (!std::holds_alternative<std::monostate>(argument.value)) {
      const ops::Parameter& parameter = step.callee->parameters[place];
      append(parameter.is_written ? written : read, std::string(parameter.name) + "=" + text_of(argument));
    }
  }
  if (step.kind == Step::Kind::keep_input) written = text_of(Buffer{Buffer::Role::output, step.number});
  return (step.kind == Step::Kind::foreign ? "foreign " : "") + step.name + "(" + read + ")" + precision_of(step) +
         (written.empty() ? "" : " -> " + written);
}

}  // namespace

std::string text_of(const Buffer& buffer) {
  constexpr const char* prefixes[] = {"in", "out", "t"};
  return prefixes[static_cast<int>(buffer.role)] + std::to_string(buffer.number);
}

std::string text_of(const View& view) {
  std::string text = text_of(view.buffer);
  if (view.is_as_given) return text;
  if (!view.byte_offset.is_constant(0)) text += "+" + view.byte_offset.text();
  text += ":" + std::string(name_of(view.dtype)) + text_of(view.sizes);
  const std::string strides = text_of(view.strides);
  return strides == text_of(contiguous_strides(view.sizes)) ? text : text + "/" + strides;
}

std::string Plan::text() const {
  const Definition& plan = *definition_;
  std::ostringstream lines;
  for (std::size_t i = 0; i < plan.inputs.size(); ++i) lines << "input " << text_of(plan.inputs[i], i) << '\n';
  for (const Requirement& requirement : plan.requirements) lines << "require " << text_of(requirement) << '\n';
  for (const Output& output : plan.outputs) lines << "output " << text_of(output) << '\n';
  for (std::size_t i = 0; i < plan.temporaries.size(); ++i)
    lines << "temporary " << text_of(plan.temporaries[i], i) << '\n';
  for (std::size_t i = 0; i < plan.steps.size(); ++i) lines << "step " << i << ": " << text_of(plan.steps[i]) << '\n';
  return lines.str();
}

}  // namespace imbrex::plan
