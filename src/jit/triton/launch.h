// What the binding gives to a module that was compiled from a Triton kernel.
#pragma once

#include <initializer_list>

#include "imbrex/tile/base.h"

namespace imbrex {
struct Context;
class Failure;
}  // namespace imbrex

namespace imbrex::triton {

struct Library;

struct Ids {
  std::int32_t of[3];
};

struct Launch {
  std::int32_t grid[3];
  // A word for each argument: an address, an integer or a double. On `checked`, each argument's footprint follows: the
  // bytes of a run of adjacent elements, or -1 if that is unknown, then the number of other axes, and then each one's
  // size and stride in bytes, from the smallest stride up.
  const std::uint64_t* words;
  bool is_cooperative = false;  // All the programs then run at once.
  const Library* library = nullptr;
  Failure* failure = nullptr;

  Index programs() const { return Index{grid[0]} * grid[1] * grid[2]; }

  Ids ids_of(Index number) const {
    const auto id = [&](int axis, Index before) { return static_cast<std::int32_t>(number / before % grid[axis]); };
    return {{id(0, 1), id(1, grid[0]), static_cast<std::int32_t>(number / grid[0] / grid[1])}};
  }
};

// What the compiler found out about a kernel.
struct Description {
  const char* name;
  Index scratch_bytes;
  Index elements;                                      // A program visits roughly so many.
  bool may_wait = false;                               // A program may then wait for another.
  std::initializer_list<const char*> parameters = {};  // Only `checked` is given their names.
};

using Entry = void(const Context& context, const Launch& launch);

}  // namespace imbrex::triton

extern "C" IMBREX_API imbrex::triton::Entry imbrex_triton;
