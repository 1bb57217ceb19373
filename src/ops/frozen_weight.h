// The products of a weight that gets no gradient, and so may be quantised.
#pragma once

#include "ops/check.h"

namespace imbrex::ops {

// As `Check::layer`.
Index check_frozen_layer(const Context& context, const Check& check, const Tensor& input, const Tensor& weight,
                         const Optional& bias);

// y = x weight^T + bias or C, and dx = dy weight + bias or C, for matrices. The bias or C may be the result.
void frozen_product(const Context& context, const Tensor& x, const Tensor& weight, const Optional& bias_or_c,
                    const Tensor& y);
void frozen_product_backward(const Context& context, const Tensor& dy, const Tensor& weight, const Optional& bias_or_c,
                             const Tensor& dx);

}  // namespace imbrex::ops
