// Holds the table's entries for the optimisers. AdamW's updates a group of parameters and advances their step counts.
#include <algorithm>

#include "ops/table.h"

namespace imbrex::ops {
namespace {

std::vector<Tensor> list_of_length(const Arguments& args, std::string_view name, std::size_t length) {
  std::vector<Tensor> list = args.tensors(name);
  if (list.size() != length) args.fail(name, "must have " + std::to_string(length) + " tensors");
  return list;
}

// `max_exp_avg_sqs` is empty except for AMSGrad, and only the 16-bit parameters have `compensations`.
std::vector<AdamWUpdate> updates_of(const Arguments& args) {
  const std::vector<Tensor> parameters = args.tensors("parameters");
  const std::size_t count = parameters.size();
  const auto halves = std::count_if(parameters.begin(), parameters.end(), [](const Tensor& x) { return x.is_half(); });
  const std::vector<Tensor> gradients = list_of_length(args, "gradients", count);
  const std::vector<Tensor> exp_avgs = list_of_length(args, "exp_avgs", count);
  const std::vector<Tensor> exp_avg_sqs = list_of_length(args, "exp_avg_sqs", count);
  const std::vector<Tensor> compensations = list_of_length(args, "compensations", static_cast<std::size_t>(halves));
  const std::vector<Tensor> maxima = args.tensors("max_exp_avg_sqs");
  if (!maxima.empty() && maxima.size() != count) args.fail("max_exp_avg_sqs", "must be empty or as long as parameters");

  std::vector<AdamWUpdate> updates;
  updates.reserve(count);
  auto compensation = compensations.begin();
  for (std::size_t i = 0; i < count; ++i) {
    AdamWState state{exp_avgs[i], exp_avg_sqs[i]};
    if (!maxima.empty()) state.max_exp_avg_sq = maxima[i];
    if (parameters[i].is_half()) state.compensation = *compensation++;
    updates.push_back({parameters[i], gradients[i], state});
  }
  return updates;
}

void update_group(const Context& context, const Arguments& args) {
  const AdamWOptions options{args.number("rate"),    args.number("beta1"),        args.number("beta2"),
                             args.number("epsilon"), args.number("weight_decay"), args.flag("maximize")};
  std::vector<AdamWUpdate> updates = updates_of(args);
  const std::vector<Tensor> steps = list_of_length(args, "steps", updates.size());
  for (const Tensor& step : steps) {
    if (!(step.dtype == float32) || step.elements() != 1) args.fail("step", "must be one float32");
  }
  // The counts advance one by one, since a parameter that is listed twice takes two steps.
  const auto count_of = [&](std::size_t i) -> float& { return *static_cast<float*>(steps[i].data); };
  for (std::size_t i = 0; i < updates.size(); ++i) updates[i].state.step = count_of(i) += 1;
  try {
    adamw_all(context, options, updates);
  } catch (...) {
    for (std::size_t i = 0; i < updates.size(); ++i) count_of(i) -= 1;
    throw;
  }
}

}  // namespace

void add_optimizer_operators(Table& table) {
  Parameter steps = out("steps");
  steps.is_on_host = true;
  table.add(
      "adamw",
      {out("parameters"), in("gradients"), out("exp_avgs"), out("exp_avg_sqs"), out("max_exp_avg_sqs"), steps,
       out("compensations"), in("rate"), in("beta1"), in("beta2"), in("epsilon"), in("weight_decay"), in("maximize")},
      [](const Context& context, const Arguments& args) { update_group(context, args); });

  table.add("orthogonalise", {out("matrices"), in("a"), in("b"), in("c"), in("steps"), in("epsilon")},
            [](const Context& context, const Arguments& args) {
              orthogonalise(
                  context,
                  {args.single("a"), args.single("b"), args.single("c"), args.integer("steps"), args.single("epsilon")},
                  args.tensor("matrices"));
            });
}

}  // namespace imbrex::ops
