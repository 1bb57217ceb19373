// What stands before a user's source when `imbrex.jit` compiles it.
#pragma once

#include <string>

#include "imbrex/kernel.h"
#include "jit/module.h"

namespace imbrex::jit {

template <class T>
void assign(T& member, double value, const char* name) {
  static_assert(std::is_arithmetic_v<T>, "only a member that is a number can be given by keyword");
  using Limits = std::numeric_limits<T>;
  if (Limits::is_integer && !(value >= Limits::lowest() && value < Limits::max() + 1.0 && value == std::floor(value)))
    throw ArgumentError(name + std::string(" must be a whole number that its type can hold, but is ") +
                        std::to_string(value));
  member = static_cast<T>(value);
}

}  // namespace imbrex::jit

using namespace imbrex::language;  // NOLINT(google-build-using-namespace)
