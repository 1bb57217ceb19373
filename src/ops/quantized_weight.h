// A weight in quantised blocks, which is a tensor of uint8. docs/reference/formats.md has the format.
#pragma once

#include "imbrex/tile/work.h"
#include "ops/check.h"

namespace imbrex::ops {

inline bool is_quantized(const FrozenWeight& weight) { return weight.values.dtype == uint8; }

// The rows of a stack follow each other in one matrix.
tile::QuantizedMatrix matrix_of(const FrozenWeight& weight);

// Checks a quantised weight that has `rank` axes and this many inputs.
void check_blocks(const Context& context, const Check& check, const FrozenWeight& weight, int rank, Index columns);

// Does as `Check::layer` does, for a weight that may be quantised.
Index check_frozen_layer(const Context& context, const Check& check, const Tensor& input, const FrozenWeight& weight,
                         const Optional& bias);

}  // namespace imbrex::ops
