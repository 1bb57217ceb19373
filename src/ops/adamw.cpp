#include <cmath>

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {

void adamw(const Context& context, const AdamWOptions& options, const Tensor& parameter, const Tensor& gradient,
           const AdamWState& state) {
  const Check check("adamw");
  check.type("parameter", parameter);
  check.shape("gradient", gradient, parameter.sizes);
  check.shape("exp_avg", state.exp_avg, parameter.sizes);
  check.shape("exp_avg_sq", state.exp_avg_sq, parameter.sizes);
  check.shape("max_exp_avg_sq", state.max_exp_avg_sq, parameter.sizes);

  if (state.compensation) {
    // Kahan's sum: an update too small to move the parameter is kept, and added to the next.
    check.shape("compensation", state.compensation, parameter.sizes);
    Staging staging(context);
    const Tensor exact = staging.empty(parameter.sizes);
    add(context, parameter, *state.compensation, 1, exact);
    adamw(context, options, exact, gradient, {state.exp_avg, state.exp_avg_sq, state.max_exp_avg_sq, state.step});
    copy(context, exact, parameter);
    return add(context, exact, parameter, -1, *state.compensation);
  }

  kernels::AdamWStep step{};
  step.sign = options.maximize ? -1.F : 1.F;
  step.decay = static_cast<float>(1 - options.rate * options.weight_decay);
  step.mean_rate = static_cast<float>(1 - options.beta1);
  step.beta2 = static_cast<float>(options.beta2);
  step.square_rate = static_cast<float>(1 - options.beta2);
  step.step_size = static_cast<float>(options.rate / (1 - std::pow(options.beta1, state.step)));
  step.unbias = static_cast<float>(1 / std::sqrt(1 - std::pow(options.beta2, state.step)));
  step.epsilon = static_cast<float>(options.epsilon);
  if (state.max_exp_avg_sq) {
    map(context, kernels::AmsGrad<float>{step},
        {parameter, gradient, state.exp_avg, state.exp_avg_sq, state.max_exp_avg_sq});
  } else {
    map(context, kernels::AdamW<float>{step}, {parameter, gradient, state.exp_avg, state.exp_avg_sq});
  }
}

}  // namespace imbrex::ops
