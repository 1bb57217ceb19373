// What stands before a user's source when `imbrex.jit` compiles it.
#pragma once

#include <atomic>
#include <string>

#include "imbrex/kernel.h"
#include "jit/module.h"

namespace imbrex::jit {

inline std::atomic<const tile::cpu::Drivers*> lent_drivers;

template <class T>
void assign(T& member, double value, const char* name) {
  static_assert(std::is_arithmetic_v<T>, "only a member that is a number can be given by keyword");
  using Limits = std::numeric_limits<T>;
  if (Limits::is_integer && !(value >= Limits::lowest() && value < Limits::max() + 1.0 && value == std::floor(value)))
    throw ArgumentError(name + std::string(" must be a whole number that its type can hold, but is ") +
                        std::to_string(value));
  member = static_cast<T>(value);
}

// `make` returns the kernel with its members set.
template <class Make>
void answer(Request& request, Failure& failure, Make make) {
  lent_drivers.store(request.drivers, std::memory_order_relaxed);
  failure.capture([&] { request.bound = make(); });
}

}  // namespace imbrex::jit

// This stands in for the library's. A module has just one source.
const imbrex::tile::cpu::Drivers& imbrex::cpu_drivers() { return *jit::lent_drivers; }

using namespace imbrex::language;  // NOLINT(google-build-using-namespace)
