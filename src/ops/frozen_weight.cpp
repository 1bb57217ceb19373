// Multiplies by a layer's weight, which may be quantised. The product's workers decode such a one as they pack it.
#include "ops/frozen_weight.h"

#include <algorithm>

#include "ops/launch.h"
#include "ops/linear.h"
#include "ops/live_rows.h"

namespace imbrex::ops {
namespace {

using tile::QuantizedMatrix;

constexpr Index most_decoded_rows = 12;  // of x, for which it is faster to decode in registers, again for each four

QuantizedMatrix matrix_of(const Tensor& blocks) {
  const int bits = blocks.sizes[2] == QuantizedMatrix::block_bytes(4) ? 4 : 8;
  return {static_cast<std::uint8_t*>(blocks.data), blocks.sizes[0], blocks.sizes[1], bits};
}

void check_blocks(const Context& context, const Check& check, const Tensor& blocks, Index columns) {
  if (!target_of(context).traits.has_cpu_kernels) check.fail("quantised weights need a CPU's own target");
  if (blocks.rank() != 3) check.fail("a quantised weight must have 3 dimensions");
  const QuantizedMatrix matrix = matrix_of(blocks);
  const Index count = ceil_div(columns, QuantizedMatrix::block_size);
  check.shape("a quantised weight for this input", blocks,
              {matrix.rows, count, QuantizedMatrix::block_bytes(matrix.bits)}, uint8);
  if (!is_contiguous(blocks)) check.fail("a quantised weight must be contiguous");
}

// Calls visit(first row, their blocks, room for them as dense floats). There is at least one panel.
template <class Visit>
void each_panel(const Context& context, const Tensor& blocks, Visit visit) {
  constexpr Index most_floats = 1 << 20;
  const Index rows = blocks.sizes[0], columns = matrix_of(blocks).padded_columns();
  const Index panels = std::max<Index>(1, ceil_div(rows * columns, most_floats));
  const Index size = std::max<Index>(1, ceil_div(rows, panels));
  Staging staging(context);
  const Tensor room = staging.empty({std::min(size, rows), columns});
  for (Index first = 0; first == 0 || first < rows; first += size) {
    const Index count = std::min(size, rows - first);
    visit(first, matrix_of(blocks.narrowed(0, first, count)), room.narrowed(0, 0, count));
  }
}

void copy_with_zeros_after(const Context& context, const Tensor& matrix, const Tensor& wider) {
  copy(context, matrix, wider.narrowed(1, 0, matrix.sizes[1]));
  fill(context, wider.narrowed(1, matrix.sizes[1], wider.sizes[1] - matrix.sizes[1]), 0);
}

void product_of_few_rows(const Context& context, const Tensor& x, const WeightProduct& product) {
  const QuantizedMatrix matrix = matrix_of(product.weight);
  Staging staging(context);
  const Tensor padded = staging.empty({x.sizes[0], matrix.padded_columns()}), sums = staging.empty(product.out.sizes);
  copy_with_zeros_after(context, x, padded);
  target_of(context).multiply_quantized(context, static_cast<const float*>(padded.data), x.sizes[0], matrix,
                                        static_cast<float*>(sums.data));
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
  if (product.weight.dtype == uint8) {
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

void check_weight(const Context& context, const Check& check, const Tensor& weight, const Tensor& blocks) {
  check.least_rank("weight", weight, 2);
  check_blocks(context, check, blocks, weight.sizes[-1]);
  check.shape("weight", weight, {blocks.sizes[0], weight.sizes[-1]});
}

}  // namespace

Index check_frozen_layer(const Context& context, const Check& check, const Tensor& input, const Tensor& weight,
                         const Optional& bias) {
  if (!(weight.dtype == uint8)) return check.layer(input, weight, bias);
  check.least_rank("input", input, 1);
  check_blocks(context, check, weight, input.sizes[-1]);
  check.shape("bias", bias, {weight.sizes[0]});
  return weight.sizes[0];
}

void forward_product(const Context& context, const Tensor& x, const WeightProduct& product,
                     const Kernel<tile::GemmWork>& epilogue, Operands operands) {
  if (product.weight.dtype == uint8 && x.sizes[0] <= most_decoded_rows && operands.size() == 0)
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

void quantize(const Context& context, const Tensor& weight, const Tensor& blocks) {
  check_weight(context, Check("quantize"), weight, blocks);
  each_panel(context, blocks, [&](Index first, const QuantizedMatrix& matrix, const Tensor& room) {
    copy_with_zeros_after(context, weight.narrowed(0, first, matrix.rows), room);
    target_of(context).quantize(context, static_cast<const float*>(room.data), matrix);
  });
}

void dequantize(const Context& context, const Tensor& blocks, const Tensor& weight) {
  check_weight(context, Check("dequantize"), weight, blocks);
  each_panel(context, blocks, [&](Index first, const QuantizedMatrix& matrix, const Tensor& room) {
    target_of(context).dequantize(context, matrix, static_cast<float*>(room.data));
    copy(context, room.narrowed(1, 0, weight.sizes[1]), weight.narrowed(0, first, matrix.rows));
  });
}

void frozen_linear(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
                   const Tensor& out) {
  const Check check("linear");
  const Index outputs = check_frozen_layer(context, check, input, weight, bias);
  check.shape("out", out, input.sizes.without_last(1) + Dims{outputs});
  Staging staging(context);
  const Tensor x = staging.as_matrix(input);
  forward_product(context, x, {weight, bias, staging.as_output_matrix(out)});
  staging.finish();
}

void frozen_linear_backward(const Context& context, const Tensor& dout, const Tensor& weight, const Tensor& dinput) {
  const Check check("linear backward");
  const Index outputs = check_frozen_layer(context, check, dinput, weight, {});
  check.shape("dout", dout, dinput.sizes.without_last(1) + Dims{outputs});
  Staging staging(context);
  const Tensor all_dy = staging.as_matrix(dout), all_dx = staging.as_output_matrix(dinput);
  {
    LiveRows live(context, all_dy, Optional());
    const Tensor dy = live.input(all_dy);
    backward_product(context, dy, {weight, {}, live.output(all_dx)});
    live.finish();
  }
  staging.finish();
}

}  // namespace imbrex::ops
