#include "ops/activation.h"

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {

void check_activated(const Check& check, const Activated& activated) {
  check.type("input", activated.input);
  check.shape("gain", activated.gain, activated.input.sizes);
}

void check_gradients(const Check& check, const Activated& activated, const Tensor& dinput, const Optional& dgain) {
  check_activated(check, activated);
  check.shape("dinput", dinput, activated.input.sizes);
  check.shape("dgain", dgain, activated.input.sizes);
  if (dgain.has_value() != activated.gain.has_value()) check.fail("dgain and gain must be given together");
}

void activate(const Context& context, const Activated& activated, const Tensor& out) {
  const Check check("activation");
  check_activated(check, activated);
  check.shape("out", out, activated.input.sizes);
  with_function(activated.function, [&](auto function) {
    using Function = decltype(function);
    if (activated.gain) return map(context, kernels::Gate<float, Function>{}, {activated.input, activated.gain, out});
    map(context, kernels::Activate<float, Function>{}, {activated.input, out});
  });
}

void activate_backward(const Context& context, const Activated& activated, const Tensor& dout, const Tensor& dinput,
                       const Optional& dgain) {
  const Check check("activation backward");
  check_gradients(check, activated, dinput, dgain);
  check.shape("dout", dout, activated.input.sizes);
  with_function(activated.function, [&](auto function) {
    using Function = decltype(function);
    if (!dgain) return map(context, kernels::ActivateBackward<float, Function>{}, {dout, activated.input, {}, dinput});
    map(context, kernels::GateBackward<float, Function>{}, {dout, activated.input, activated.gain, {}, dgain, dinput});
  });
}

}  // namespace imbrex::ops
