// Runs a plan's steps in their order, on the caller's thread.
#include <chrono>

#include "imbrex/ops.h"
#include "imbrex/runtime.h"
#include "ops/pending_rows.h"
#include "plan/definition.h"
#include "runtime/model.h"

namespace imbrex::plan {
namespace {

double wall_seconds() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

Context context_for(const Step& step, Context context) {
  context.precision = step.precision;
  context.fp8 = step.fp8;
  context.forces_int8 = context.forces_int8 && step.precision == Precision::int8;
  return context;
}

bool lies_by_columns(const Tensor& weight) { return weight.strides[-2] < weight.strides[-1]; }

// Returns zero unless one rounded input can serve the gradients of all the weights, which follow it in `values`.
Index shared_rounded_bytes(const Context& context, const std::vector<ops::Value>& values) {
  if (context.precision != Precision::int8) return 0;
  const auto &input = std::get<Tensor>(values[0]), &first = std::get<Tensor>(values[1]);
  const Index bytes = ops::rounded_input_bytes(context, input, first);
  for (std::size_t place = 2; place < values.size(); ++place) {
    const auto& weight = std::get<Tensor>(values[place]);
    if (ops::rounded_input_bytes(context, input, weight) != bytes) return 0;
    if (lies_by_columns(weight) != lies_by_columns(first)) return 0;
  }
  return bytes;
}

}  // namespace

void Host::run_foreign_step(std::size_t /*number*/, const std::vector<ops::Value>& /*values*/) {
  fail("this host runs no foreign steps");
}

void* WorkspaceHost::allocate_arena(Index bytes) { return temporaries_.take<char>(bytes); }

Tensor WorkspaceHost::allocate_output(std::size_t /*number*/, const Tensor& form, bool /*is_gradient*/) {
  return {temporaries_.take<char>(form.elements() * element_bytes(form.dtype)), form.dtype, form.sizes, form.strides};
}

Run::Run(const Layout& layout, const Inputs& inputs, Host& host)
    : layout_(layout), inputs_(inputs), host_(host), outputs_(layout.definition_->outputs.size()) {
  const Definition& definition = *layout.definition_;
  if (!inputs_fit(definition, inputs, layout.variables())) fail("the inputs do not fit the layout");
  for (std::size_t number = 0; number < outputs_.size(); ++number) {
    const View& view = definition.outputs[number].view;
    if (!view.is_as_given) allocate_output(number, form_of(view, layout.variables()));
  }
  if (layout.arena_bytes() > 0) arena_ = static_cast<char*>(host.allocate_arena(layout.arena_bytes()));
}

const Tensor& Run::allocate_output(std::size_t number, const Tensor& form) {
  const Tensor output = host_.allocate_output(number, form, layout_.definition_->outputs[number].is_gradient);
  if (form.elements() > 0 && !has_form(output, form))
    fail("output " + std::to_string(number) +
         " was not allocated with the type, sizes and strides that were asked for");
  return outputs_[number] = output;
}

Tensor Run::tensor_of(const View& view) const {
  const Buffer& buffer = view.buffer;
  char* start = nullptr;
  if (buffer.role == Buffer::Role::temporary) {
    start = arena_ + layout_.offset_in_arena(buffer);
  } else {
    const bool is_input = buffer.role == Buffer::Role::input;
    const Tensor& whole = is_input ? std::get<Tensor>(inputs_[buffer.number]) : outputs_[buffer.number];
    if (view.is_as_given) return whole;
    start = static_cast<char*>(whole.data);
  }
  Tensor tensor = form_of(view, layout_.variables());
  tensor.data = tensor.elements() == 0 ? start : start + layout_.value(view.byte_offset);
  return tensor;
}

ops::Value Run::value_of(const Argument& argument) const {
  if (const auto* view = std::get_if<View>(&argument.value)) return tensor_of(*view);
  if (const auto* size = std::get_if<Size>(&argument.value)) return layout_.value(*size);
  if (const auto* flag = std::get_if<bool>(&argument.value)) return *flag;
  if (const auto* number = std::get_if<double>(&argument.value)) return *number;
  if (const auto* name = std::get_if<std::string>(&argument.value)) return *name;
  const auto* list = std::get_if<std::vector<Argument>>(&argument.value);
  if (list == nullptr) return {};
  std::vector<ops::Value> values;
  values.reserve(list->size());
  for (const Argument& element : *list) values.push_back(value_of(element));
  return values;
}

void Run::keep_input(const Context& context, std::size_t output) {
  const auto &input = std::get<Tensor>(values_[0]), &weight = std::get<Tensor>(values_[1]);
  if (const Index bytes = shared_rounded_bytes(context, values_); bytes > 0) {
    const Tensor& rounded = allocate_output(output, Tensor::dense(nullptr, {bytes}, uint8));
    if (ops::round_input(context, input, weight, rounded)) return;
  }
  ops::copy(context, input, allocate_output(output, Tensor::dense(nullptr, input.sizes, input.dtype)));
}

void Run::set_values(const Step& step) {
  values_.clear();
  for (const Argument& argument : step.arguments) values_.push_back(value_of(argument));
}

// Runs the step with this number and the next, which computes the first one's rows as it needs them.
void Run::run_feeding(const Context& context, std::size_t producer) {
  const Definition& definition = *layout_.definition_;
  const Step &first = definition.steps[producer], &second = definition.steps[producer + 1];
  const Buffer result = std::get<View>(first.arguments[first.callee->place_of("out")].value).buffer;
  const bool is_read_later =
      result.role != Buffer::Role::temporary || definition.temporaries[result.number].last_step > producer + 1;
  set_values(first);
  ops::PendingRows pending(*first.callee, std::move(values_), is_read_later);
  set_values(second);
  Context feeding = context_for(second, context);
  if (target_traits(context).has_cpu_kernels && pending.can_feed(*second.callee, values_)) {
    feeding.pending_input = &pending;
  } else {
    pending.complete(context);
  }
  second.callee->call(feeding, values_);
  if (pending.state == ops::PendingRows::State::waiting) pending.complete(context);
}

void Run::run_step(const Context& context, const Step& step) {
  set_values(step);
  switch (step.kind) {
    case Step::Kind::call: step.callee->call(context, values_); break;
    case Step::Kind::keep_input: keep_input(context, step.number); break;
    case Step::Kind::foreign: host_.run_foreign_step(step.number, values_); break;
  }
}

void Run::run_steps(const Context& context, std::vector<StepReport>* report) {
  const std::vector<Step>& steps = layout_.definition_->steps;
  if (report == nullptr) {
    for (std::size_t number = 0; number < steps.size(); number += steps[number].feeds_next ? 2 : 1) {
      const Step& step = steps[number];
      step.feeds_next ? run_feeding(context, number) : run_step(context_for(step, context), step);
    }
    return;
  }
  // A report times each step by itself. The results have the same bits.
  const auto now = target_traits(context).is_modelled ? modelled_seconds : wall_seconds;
  for (const Step& step : steps) {
    StepReport entry;
    Context counting = context_for(step, context);
    counting.counts = &entry.counts;
    const double start = now();
    run_step(counting, step);
    entry.seconds = now() - start;
    report->push_back(entry);
    if (context.counts == nullptr) continue;
    context.counts->narrow += entry.counts.narrow;
    context.counts->guarded += entry.counts.guarded;
    context.counts->int8 += entry.counts.int8;
  }
}

std::vector<Tensor> Plan::run(const Context& context, const Inputs& inputs, Host& host,
                              std::vector<StepReport>* report) const {
  const std::shared_ptr<const Layout> layout = match(inputs);
  if (!layout) fail("the inputs do not fit");
  Run run(*layout, inputs, host);
  run.run_steps(context, report);
  return run.outputs();
}

}  // namespace imbrex::plan
