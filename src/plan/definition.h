// The data that a Plan holds, and what its source files share.
#pragma once

#include "imbrex/plan.h"

namespace imbrex::plan {

struct Requirement {
  Size a;
  Relation relation;
  Size b;
};

struct Input {
  enum class Kind : std::uint8_t { tensor, number, as_given, ignored };

  Kind kind;
  View view;  // A tensor has this form.
  Size number = 0;
};

struct Output {
  View view;  // It is as given if `keep_input` makes the output.
  bool is_gradient = false;
};

struct Temporary {
  Size bytes;
  bool is_used = false;
  std::size_t first_step = 0, last_step = 0;
};

struct Step {
  enum class Kind : std::uint8_t { call, keep_input, foreign };

  Kind kind;
  std::string name;

  // A call has one for each parameter of its operator. `keep_input` has the input, and then the weights.
  std::vector<Argument> arguments;

  const ops::Operator* callee = nullptr;
  Precision precision = Precision::highest;
  NumberFormat fp8 = NumberFormat::float32;
  std::size_t number = 0;   // This is the output of `keep_input`, or a foreign step's number among the foreign ones.
  bool feeds_next = false;  // It may run inside the next step, which reads its result.
};

struct Definition {
  Sizes variables;
  std::vector<Requirement> requirements;
  std::vector<Input> inputs;
  std::vector<Output> outputs;
  std::vector<Temporary> temporaries;
  std::vector<Step> steps;
};

[[noreturn]] inline void fail(const std::string& message) { throw ArgumentError("plan: " + message); }

// These throw ArgumentError on an overflow.
Index checked_sum(Index a, Index b);
Index checked_product(Index a, Index b);

inline Index element_bytes(DType dtype) { return dtype.bits / 8; }

template <class Visit>
void for_each_view(const std::vector<Argument>& arguments, const Visit& visit) {
  for (const Argument& argument : arguments) {
    if (const auto* view = std::get_if<View>(&argument.value)) visit(*view);
    if (const auto* list = std::get_if<std::vector<Argument>>(&argument.value)) for_each_view(*list, visit);
  }
}

// Returns the view as a tensor that has no data yet.
Tensor form_of(const View& view, const std::vector<Index>& variables);

// Says whether the tensor has the form's type, sizes and strides. The stride of an axis of size one does not count.
bool has_form(const Tensor& tensor, const Tensor& form);

// Returns a tensor with no data for each input that has a form, and an Index for each number. One that is taken as
// given gets `true`, and one that is ignored gets nothing.
Inputs input_forms(const Definition& definition, const std::vector<Index>& variables);

std::string text_of(const Buffer& buffer);
std::string text_of(const View& view);

}  // namespace imbrex::plan
