#pragma once

#include "imbrex/tile/context.h"

namespace imbrex::ops {

// What the products of a linear layer may be rounded to, fused or not. Only plain layers have FP8.
inline NumberFormat linear_format(const Context& context) {
  return context.precision == Precision::int8 ? NumberFormat::int8 : NumberFormat::float32;
}

}  // namespace imbrex::ops
