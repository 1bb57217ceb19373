#include <algorithm>
#include <cmath>
#include <map>

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

void check_update(const AdamWUpdate& update) {
  const Check check("adamw");
  const Dims& sizes = update.parameter.sizes;
  check.type("parameter", update.parameter);
  check.shape("gradient", update.gradient, sizes);
  check.shape("exp_avg", update.state.exp_avg, sizes);
  check.shape("exp_avg_sq", update.state.exp_avg_sq, sizes);
  check.shape("max_exp_avg_sq", update.state.max_exp_avg_sq, sizes);
  check.shape("compensation", update.state.compensation, sizes);
}

kernels::AdamWStep step_of(const AdamWOptions& options, double number) {
  kernels::AdamWStep step{};
  step.sign = options.maximize ? -1.F : 1.F;
  step.decay = static_cast<float>(1 - options.rate * options.weight_decay);
  step.mean_rate = static_cast<float>(1 - options.beta1);
  step.beta2 = static_cast<float>(options.beta2);
  step.square_rate = static_cast<float>(1 - options.beta2);
  step.step_size = static_cast<float>(options.rate / (1 - std::pow(options.beta1, number)));
  step.unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(options.beta2, number)));
  step.epsilon = static_cast<float>(options.epsilon);
  return step;
}

// Calls use(body, operands).
template <class Use>
void with_body(const AdamWOptions& options, const AdamWUpdate& update, Use use) {
  const AdamWState& state = update.state;
  const Optional all[] = {state.compensation, update.parameter, update.gradient,
                          state.exp_avg,      state.exp_avg_sq, state.max_exp_avg_sq};
  const auto with = [&](auto body) {
    using Body = decltype(body);
    if (!state.compensation) return use(body, Operands(all + 1, Body::Operands::size));
    use(kernels::Compensated<Body>{body, view_of(update.parameter).format}, Operands(all, Body::Operands::size + 1));
  };
  const kernels::AdamWStep step = step_of(options, state.step);
  state.max_exp_avg_sq ? with(kernels::AmsGrad<float>{step}) : with(kernels::AdamW<float>{step});
}

// Updates that one launch can take: flat ones at the same step, with the same operands in the same formats.
struct Group {
  const AdamWUpdate* first = nullptr;
  tile::MapListWork work;
  std::vector<tile::FlatOperands> entries;
};
using Groups = std::map<std::tuple<double, bool, std::vector<tile::Format>>, Group>;

void add_to_group(Groups& groups, const AdamWUpdate& update, Operands operands) {
  tile::FlatOperands entry{{}, update.parameter.elements()};
  std::vector<tile::Format> formats;
  for (const Optional& operand : operands) {
    entry.data[formats.size()] = operand->data;
    formats.push_back(view_of(operand).format);
  }
  Group& group = groups[{update.state.step, update.state.compensation.has_value(), formats}];
  group.first = &update;
  std::copy(formats.begin(), formats.end(), group.work.formats);
  group.entries.push_back(entry);
}

}  // namespace

void adamw(const Context& context, const AdamWOptions& options, const Tensor& parameter, const Tensor& gradient,
           const AdamWState& state) {
  adamw_all(context, options, {{parameter, gradient, state}});
}

void adamw_all(const Context& context, const AdamWOptions& options, const std::vector<AdamWUpdate>& updates) {
  std::for_each(updates.begin(), updates.end(), check_update);
  const Target& target = target_of(context);
  Groups groups;
  for (const AdamWUpdate& update : updates) {
    with_body(options, update, [&](const auto& body, Operands operands) {
      const bool joins =
          target.has_map_lists() && update.parameter.elements() > 0 &&
          std::all_of(operands.begin(), operands.end(), [](const Optional& x) { return is_contiguous(*x); });
      joins ? add_to_group(groups, update, operands) : map(context, body, operands);
    });
  }
  for (auto& keyed : groups) {
    Group& group = keyed.second;
    group.work.entries = group.entries.data();
    group.work.count = static_cast<Index>(group.entries.size());
    with_body(options, *group.first,
              [&](const auto& body, Operands /*operands*/) { target.launch(context, body, group.work); });
  }
}

}  // namespace imbrex::ops
