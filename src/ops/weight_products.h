// The two products that read a layer's weight, which may be quantised. Every form of the layer goes through these, so
// all have the same bits, and share what a CPU keeps packed.
#pragma once

#include <vector>

#include "ops/launch.h"

namespace imbrex::ops {

// One product of a layer's weight. All its tensors but a bias or a quantised weight are matrices.
struct WeightProduct {
  FrozenWeight weight;
  Optional bias_or_c;  // It may be `out`.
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

// Does the same, and takes the gradient on through the activation before the layer, in the epilogue. `value` gets the
// activation's result again, if it is given. A gate needs `dgain`.
void activated_backward_product(const Context& context, const Tensor& dy, const WeightProduct& product,
                                const Activated& activated, const Optional& value, const Optional& dgain);

}  // namespace imbrex::ops
