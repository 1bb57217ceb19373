#include "ops/weight_products.h"

#include "ops/activation.h"
#include "ops/linear.h"
#include "ops/quantized_weight.h"

namespace imbrex::ops {
namespace {

constexpr Index most_decoded_rows = 12;  // of x, for which it is faster to decode in registers, again for each four

void product_of_few_rows(const Context& context, const Tensor& x, const WeightProduct& product) {
  Staging staging(context);
  const Tensor sums = staging.empty(product.out.sizes);
  multiply_decoding(context, x, product.weight, sums);
  const Tensor total = product.update ? sums : product.out;
  if (product.bias_or_c) {
    add(context, sums, *product.bias_or_c, 1, total);
  } else if (!product.update) {
    copy(context, sums, total);
  }
  if (product.update) gemm(context, {product.update->left, product.update->right, product.out, total});
}

// Returns the product of `a` with the weight's transpose in the forward direction, and otherwise with the weight.
Gemm gemm_of(const Context& context, const Tensor& a, const WeightProduct& product, bool is_forward) {
  Gemm whole{a, Tensor::dense(nullptr, {a.sizes[1], product.out.sizes[1]}), product.out, product.bias_or_c};
  if (is_quantized(product.weight)) {
    whole.quantized_b = matrix_of(product.weight);
    whole.transposes_quantized_b = is_forward;
  } else {
    whole.b = is_forward ? product.weight.transposed() : product.weight;
  }
  whole.format = linear_format(context);
  if (context.fp8 != NumberFormat::float32 && product.has_fp8)
    whole.format = is_forward ? NumberFormat::e4m3 : context.fp8;
  whole.is_forward = is_forward;
  whole.b_is_weight = true;
  whole.update = product.update;
  return whole;
}

}  // namespace

void forward_product(const Context& context, const Tensor& x, const WeightProduct& product,
                     const Kernel<tile::GemmWork>& epilogue, Operands operands) {
  if (is_quantized(product.weight) && x.sizes[0] <= most_decoded_rows && operands.size() == 0)
    return product_of_few_rows(context, x, product);
  gemm(context, gemm_of(context, x, product, /*is_forward=*/true), epilogue, operands);
}

void forward_products(const Context& context, const Tensor& x, const std::vector<WeightProduct>& products) {
  const auto multiply = [&](const Context& sharing) {
    for (const WeightProduct& product : products) forward_product(sharing, x, product);
  };
  if (products.size() < 2) return multiply(context);
  share_input(context, gemm_of(context, x, products.front(), /*is_forward=*/true), multiply);
}

void backward_product(const Context& context, const Tensor& dy, const WeightProduct& product,
                      const Kernel<tile::GemmWork>& epilogue, Operands operands) {
  gemm(context, gemm_of(context, dy, product, /*is_forward=*/false), epilogue, operands);
}

void activated_backward_product(const Context& context, const Tensor& dy, const WeightProduct& product,
                                const Activated& activated, const Optional& value, const Optional& dgain) {
  with_function(activated.function, [&](auto function) {
    using Function = decltype(function);
    if (!dgain)
      return backward_product(context, dy, product, kernels::ActivateBackward<float, Function>{},
                              {activated.input, value, product.out});
    backward_product(context, dy, product, kernels::GateBackward<float, Function>{},
                     {activated.input, activated.gain, value, dgain, product.out});
  });
}

}  // namespace imbrex::ops
