// Turns the fault of a Triton program into an exception.
#pragma once

#include <string>

#include "imbrex/tile/foreign.h"
#include "jit/triton/library.h"

namespace imbrex::triton {

inline std::string text_of(Ids program) {
  const auto [x, y, z] = program.of;
  return '(' + std::to_string(x) + ", " + std::to_string(y) + ", " + std::to_string(z) + ')';
}

inline void throw_if(const Fault& fault, const Description& kernel) {
  if (fault.text != nullptr)
    throw std::runtime_error(fault.text + (", in program " + text_of(fault.program)) + " of " + kernel.name);
}

}  // namespace imbrex::triton
