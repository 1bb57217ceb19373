// The products of a weight that gets no gradient, and so may be quantised.
#pragma once

#include <vector>

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {

// As `Check::layer`.
Index check_frozen_layer(const Context& context, const Check& check, const Tensor& input, const Tensor& weight,
                         const Optional& bias);

// One product of a layer's weight. All its tensors but a bias or a quantised weight are matrices.
struct WeightProduct {
  Tensor weight;
  Optional bias_or_c;  // may be `out`
  Tensor out;
  std::optional<LowRankUpdate> update = {};
  bool has_fp8 = false;  // Only a plain layer follows `Context::fp8`.
};

// Computes out = x weight^T + bias or C + update, followed by an epilogue as in `gemm`.
void forward_product(const Context& context, const Tensor& x, const WeightProduct& product,
                     const Kernel<tile::GemmWork>& epilogue = kernels::NoEpilogue{}, Operands operands = {});

// Does the same for each of the layers that read x, which is rounded once for all of them.
void forward_products(const Context& context, const Tensor& x, const std::vector<WeightProduct>& products);

// Computes out = dy weight + bias or C + update, followed by an epilogue as in `gemm`.
void backward_product(const Context& context, const Tensor& dy, const WeightProduct& product,
                      const Kernel<tile::GemmWork>& epilogue = kernels::NoEpilogue{}, Operands operands = {});

}  // namespace imbrex::ops
