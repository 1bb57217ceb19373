#pragma once

#include "targets/target.h"

namespace imbrex {

// For any architecture: the simulated device says which it is.
const Target& simulated_cuda_target();

}  // namespace imbrex
