// What a CPU's own target is asked to do for low-rank adapters. The operators fill these structs in, so this header
// includes no instruction set.
#pragma once

#include "imbrex/tile/work.h"

namespace imbrex::tile {

// C gains left (rows by rank) times right (rank by columns). The rows of both are adjacent elements.
struct LowRankUpdate {
  Matrix<const float> left, right;
  Index rank = 0;
};

}  // namespace imbrex::tile
