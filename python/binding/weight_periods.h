// Lets a write that PyTorch has counted end the trust in a kept weight, also within a period.
#pragma once

#include <nanobind/nanobind.h>

#include "imbrex/tensor.h"

namespace imbrex::binding {

// It is told of each tensor that a native call gets, and does nothing outside a period.
void note_version(nanobind::handle object, const Tensor& tensor);

}  // namespace imbrex::binding
