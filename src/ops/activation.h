#pragma once

#include <string>

#include "imbrex/kernels/activation.h"
#include "ops/check.h"

namespace imbrex::ops {

void check_activated(const Check& check, const Activated& activated);
void check_gradients(const Check& check, const Activated& activated, const Tensor& dinput, const Optional& dgain);

// Calls `use` with the function of kernels/activation.h that `activation` names.
template <class Use>
void with_function(Activation activation, Use use) {
  switch (activation) {
    case Activation::gelu: return use(kernels::Gelu{});
    case Activation::gelu_tanh: return use(kernels::GeluTanh{});
    case Activation::silu: return use(kernels::Silu{});
  }
  throw ArgumentError("there is no activation number " + std::to_string(static_cast<int>(activation)));
}

}  // namespace imbrex::ops
