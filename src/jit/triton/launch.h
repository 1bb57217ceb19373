// What the binding gives to a module that was compiled from a Triton kernel.
#pragma once

#include <initializer_list>

#include "imbrex/tile/context.h"

namespace imbrex::triton {

struct Launch {
  std::int32_t grid[3];
  // A word for each argument: an address, an integer or a double. On `checked`, the bytes of each tensor follow.
  const std::uint64_t* words;

  Index programs() const { return Index{grid[0]} * grid[1] * grid[2]; }
};

// What the compiler found out about a kernel.
struct Description {
  const char* name;
  Index scratch_bytes;
  Index elements;                                      // that a program visits, roughly
  std::initializer_list<const char*> parameters = {};  // their names, on `checked`
};

using Entry = void(const Context& context, const Launch& launch);

}  // namespace imbrex::triton

extern "C" IMBREX_API imbrex::triton::Entry imbrex_triton;
