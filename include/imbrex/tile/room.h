#pragma once

#include <string>

#include "imbrex/tile/errors.h"

namespace imbrex::tile {

inline void require_room(Index bytes, Index most, const char* where) {
  if (bytes <= most) return;
  throw TilesTooLarge("the kernel's tiles take " + std::to_string(bytes) + " bytes, but " + where + " has room for " +
                      std::to_string(most));
}

}  // namespace imbrex::tile
