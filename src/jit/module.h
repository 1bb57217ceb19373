// What a module that `imbrex.jit` has compiled gives to the binding that loads it.
#pragma once

#include "imbrex/compiled.h"

namespace imbrex::jit {

// Sets the members that the module was compiled for. `known` gets a bit for each that the kernel has.
using Entry = void(BoundKernel& bound, const double* values, std::uint64_t& known);

}  // namespace imbrex::jit

extern "C" IMBREX_API imbrex::jit::Entry imbrex_kernel;
