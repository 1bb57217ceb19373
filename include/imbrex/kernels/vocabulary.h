// The tile language, as kernels use it.
#pragma once

#include "imbrex/tile/math.h"
#include "imbrex/tile/operands.h"
#include "imbrex/tile/random.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::kernels {

using namespace tile;  // NOLINT(google-build-using-namespace)

// Named again, so that they hide the C library's functions, which would compute in double.
using tile::abs;
using tile::exp;
using tile::fma;
using tile::log;
using tile::max;
using tile::min;
using tile::sqrt;

}  // namespace imbrex::kernels
