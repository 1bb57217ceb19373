// What a module that `imbrex.jit` has compiled gives to the binding that loads it. It links to nothing of imbrex.
#pragma once

#include "imbrex/compiled.h"

namespace imbrex::jit {

struct Request {
  const double* values;               // They are for the members that the module was compiled to set.
  const tile::cpu::Drivers* drivers;  // The target in use lends them, if it is a CPU's.
  BoundKernel bound = {};
  std::uint64_t known = 0;  // It gains a bit for each of those members that the kernel has.
};

using Entry = void(Request& request, Failure& failure);

}  // namespace imbrex::jit

extern "C" IMBREX_API imbrex::jit::Entry imbrex_kernel;
