#pragma once

#include <stdexcept>
#include <string>

#include "imbrex/tile/base.h"

namespace imbrex::tile {

// A tuner passes over sizes that are refused in this way.
class __attribute__((visibility("default"))) TilesTooLarge : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

inline void require_room(Index bytes, Index most, const char* where) {
  if (bytes <= most) return;
  throw TilesTooLarge("the kernel's tiles take " + std::to_string(bytes) + " bytes, but " + where + " has room for " +
                      std::to_string(most));
}

}  // namespace imbrex::tile
