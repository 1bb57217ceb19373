// The products of a weight that gets no gradient, and so may be quantised.
#pragma once

#include "ops/check.h"

namespace imbrex::ops {

// As `Check::layer`.
Index check_frozen_layer(const Context& context, const Check& check, const Tensor& input, const Tensor& weight,
                         const Optional& bias);

// y = x weight^T + addend, and dx = dy weight + addend, for matrices. The addend may be the result.
void frozen_product(const Context& context, const Tensor& x, const Tensor& weight, const Optional& addend,
                    const Tensor& y);
void frozen_product_backward(const Context& context, const Tensor& dy, const Tensor& weight, const Optional& addend,
                             const Tensor& dx);

}  // namespace imbrex::ops
