// Runs a module that was compiled from a Triton kernel.
#pragma once

#include "imbrex/tile/context.h"
#include "jit/triton/faults.h"

namespace imbrex::triton {

// Lends it the library, and throws if it fails.
IMBREX_API void run_module(Entry* entry, const Context& context, Launch launch);

Checker checker();

}  // namespace imbrex::triton
