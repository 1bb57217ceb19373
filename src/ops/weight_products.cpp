#include "ops/weight_products.h"

#include "imbrex/tile/cpu/few_rows_work.h"
#include "ops/activation.h"
#include "ops/linear.h"
#include "ops/quantized_weight.h"
#include "ops/thin_products.h"

namespace imbrex::ops {
namespace {

// Offers the products to a CPU's kernels for few rows, which take them all in one parallel region. Returns whether they
// did. `gemm` would reach the same kernels, at a cost that is large beside the matmul of one token.
bool multiply_few_rows(const Context& context, const Tensor& x, const WeightProduct* products, std::size_t count) {
  const auto multiply = target_of(context).multiply_few_rows;
  if (!multiply || context.fp8 != NumberFormat::float32) return false;
  Staging staging(context);
  auto* layers = staging.take<tile::FewRowsLayer>(static_cast<Index>(count));
  for (std::size_t i = 0; i < count; ++i) {
    const WeightProduct& product = products[i];
    tile::FewRowsLayer& layer = *new (layers + i) tile::FewRowsLayer{product.out.sizes[1], any_matrix(product.out)};
    if (is_quantized(product.weight)) {
      layer.quantized = matrix_of(product.weight);
    } else {
      layer.b = any_matrix(product.weight.values).transposed();
    }
    if (product.bias_or_c) {
      const tile::View bias = view_of(*product.bias_or_c);
      layer.bias_or_c = {bias.data, bias.row_stride(), bias.column_stride(), bias.format};
    }
    if (const auto& update = product.update) layer.update = update_for_cpu(staging, update->left, update->right);
  }
  const bool allows_int8 = linear_format(context) == NumberFormat::int8;
  return multiply(context, {any_matrix(x), x.sizes[0], x.sizes[1], layers, static_cast<Index>(count), allows_int8});
}

// Returns the product of `a` with the weight's transpose in the forward direction, and otherwise with the weight.
Gemm gemm_of(const Context& context, const Tensor& a, const WeightProduct& product, bool is_forward) {
  Gemm whole{a, Tensor::dense(nullptr, {a.sizes[1], product.out.sizes[1]}), product.out, product.bias_or_c};
  if (is_quantized(product.weight)) {
    whole.quantized_b = matrix_of(product.weight);
    whole.transposes_quantized_b = is_forward;
  } else {
    whole.b = is_forward ? product.weight.values.transposed() : product.weight.values;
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
  if (operands.size() == 0 && multiply_few_rows(context, x, &product, 1)) return;
  gemm(context, gemm_of(context, x, product, /*is_forward=*/true), epilogue, operands);
}

void forward_products(const Context& context, const Tensor& x, const std::vector<WeightProduct>& products) {
  const auto multiply = [&](const Context& sharing) {
    for (const WeightProduct& product : products) forward_product(sharing, x, product);
  };
  if (products.size() < 2) return multiply(context);
  if (multiply_few_rows(context, x, products.data(), products.size())) return;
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
