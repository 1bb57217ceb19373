// What a CPU's own target is asked to do for products that read one input. The operators fill this struct in, so this
// header includes no instruction set.
#pragma once

#include <functional>

#include "imbrex/tile/work.h"

namespace imbrex::tile {

struct SharedInputWork {
  GemmWork product;                         // is one of them. Only A's data has to exist
  std::function<void(const Context&)> use;  // runs them all, and must not write to A
};

}  // namespace imbrex::tile
