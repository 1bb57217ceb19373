#pragma once

#include "targets/target.h"

namespace imbrex {

// One table serves every architecture: the simulated device says which it is.
const Target& simulated_cuda_target();

}  // namespace imbrex
