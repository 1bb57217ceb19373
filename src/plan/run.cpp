// Runs a plan's steps in their order, on the caller's thread.
#include <chrono>

#include "imbrex/ops.h"
#include "imbrex/runtime.h"
#include "ops/pending_rows.h"
#include "plan/calls.h"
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
  if (!layout.fits(inputs)) fail("the inputs do not fit the layout");
  for (std::size_t number = 0; number < outputs_.size(); ++number) {
    const View& view = definition.outputs[number].view;
    if (!view.is_as_given) allocate_output(number, form_of(view, layout.variables()));
  }
  if (layout.arena_bytes() > 0) arena_ = static_cast<char*>(host.allocate_arena(layout.arena_bytes()));
  calls_ = std::atomic_exchange(&layout.idle_calls_, std::shared_ptr<Calls>());
  if (!calls_) calls_ = std::make_shared<Calls>(definition, layout);
}

Run::~Run() { std::atomic_store(&layout_.idle_calls_, std::move(calls_)); }

const Tensor& Run::allocate_output(std::size_t number, const Tensor& form) {
  const Tensor output = host_.allocate_output(number, form, layout_.definition_->outputs[number].is_gradient);
  if (form.elements() > 0 && !has_form(output, form))
    fail("output " + std::to_string(number) +
         " was not allocated with the type, sizes and strides that were asked for");
  return outputs_[number] = output;
}

const std::vector<ops::Value>& Run::values_of(std::size_t step) {
  const Calls::Call& call = (*calls_)[step];
  for (const auto& [tensor, buffer, offset, is_as_given] : call.places) {
    if (buffer.role == Buffer::Role::temporary) {
      tensor->data = arena_ + offset;
      continue;
    }
    const bool is_input = buffer.role == Buffer::Role::input;
    const Tensor& whole = is_input ? std::get<Tensor>(inputs_[buffer.number]) : outputs_[buffer.number];
    if (is_as_given) *tensor = whole;
    tensor->data = static_cast<char*>(whole.data) + offset;
  }
  return call.values;
}

void Run::keep_input(const Context& context, const std::vector<ops::Value>& values, std::size_t output) {
  const auto &input = std::get<Tensor>(values[0]), &weight = std::get<Tensor>(values[1]);
  if (const Index bytes = shared_rounded_bytes(context, values); bytes > 0) {
    const Tensor& rounded = allocate_output(output, Tensor::dense(nullptr, {bytes}, uint8));
    if (ops::round_input(context, input, weight, rounded)) return;
  }
  ops::copy(context, input, allocate_output(output, Tensor::dense(nullptr, input.sizes, input.dtype)));
}

// Runs the step with this number and the next, which computes the first one's rows as it needs them.
void Run::run_feeding(const Context& context, std::size_t producer) {
  const Definition& definition = *layout_.definition_;
  const Step &first = definition.steps[producer], &second = definition.steps[producer + 1];
  const std::vector<ops::Value>&of_first = values_of(producer), &of_second = values_of(producer + 1);
  const std::size_t out = first.callee->place_of("out");
  Context feeding = context_for(second, context);
  if (!ops::PendingRows::has_enough_rows(std::get<Tensor>(of_first[out]))) {
    first.callee->call(context, of_first);
    second.callee->call(feeding, of_second);
    return;
  }
  const Buffer result = std::get<View>(first.arguments[out].value).buffer;
  const bool is_read_later =
      result.role != Buffer::Role::temporary || definition.temporaries[result.number].last_step > producer + 1;
  ops::PendingRows pending(*first.callee, of_first, is_read_later);
  if (target_traits(context).has_cpu_kernels && pending.can_feed(*second.callee, of_second)) {
    feeding.pending_input = &pending;
  } else {
    pending.complete(context);
  }
  second.callee->call(feeding, of_second);
  if (pending.state == ops::PendingRows::State::waiting) pending.complete(context);
}

void Run::run_step(const Context& context, std::size_t number) {
  const Step& step = layout_.definition_->steps[number];
  const std::vector<ops::Value>& values = values_of(number);
  switch (step.kind) {
    case Step::Kind::call: step.callee->call(context, values); break;
    case Step::Kind::keep_input: keep_input(context, values, step.number); break;
    case Step::Kind::foreign: host_.run_foreign_step(step.number, values); break;
  }
}

void Run::run_steps(const Context& context, std::vector<StepReport>* report) {
  const std::vector<Step>& steps = layout_.definition_->steps;
  if (report == nullptr) {
    for (std::size_t number = 0; number < steps.size(); number += steps[number].feeds_next ? 2 : 1) {
      const Step& step = steps[number];
      step.feeds_next ? run_feeding(context, number) : run_step(context_for(step, context), number);
    }
    return;
  }
  // A report times each step by itself. The results have the same bits.
  const auto now = target_traits(context).is_modelled ? modelled_seconds : wall_seconds;
  for (std::size_t number = 0; number < steps.size(); ++number) {
    StepReport entry;
    Context counting = context_for(steps[number], context);
    counting.counts = &entry.counts;
    const double start = now();
    run_step(counting, number);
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
