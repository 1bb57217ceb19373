#pragma once

#include <string>

#include "imbrex/kernels/activation.h"
#include "imbrex/ops.h"

namespace imbrex::ops {

// Calls `use` with the function of kernels/activation.h that `activation` names.
template <class Use>
void with_function(Activation activation, Use use) {
  switch (activation) {
    case Activation::gelu: return use(kernels::Gelu{});
    case Activation::gelu_tanh: return use(kernels::GeluTanh{});
  }
  throw ArgumentError("there is no activation number " + std::to_string(static_cast<int>(activation)));
}

}  // namespace imbrex::ops
