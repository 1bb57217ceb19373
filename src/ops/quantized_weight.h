// A weight in quantised blocks, which is a tensor of uint8. docs/quantization.md has the format.
#pragma once

#include "imbrex/tile/work.h"
#include "ops/check.h"

namespace imbrex::ops {

inline bool is_quantized(const Tensor& weight) { return weight.dtype == uint8; }

tile::QuantizedMatrix matrix_of(const Tensor& blocks);

// Does as `Check::layer` does, for a weight that may be quantised.
Index check_frozen_layer(const Context& context, const Check& check, const Tensor& input, const Tensor& weight,
                         const Optional& bias);

}  // namespace imbrex::ops
