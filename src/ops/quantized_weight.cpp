#include "ops/quantized_weight.h"

#include <algorithm>

#include "ops/launch.h"

namespace imbrex::ops {
namespace {

using tile::QuantizedMatrix;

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

void check_weight(const Context& context, const Check& check, const Tensor& weight, const Tensor& blocks) {
  check.least_rank("weight", weight, 2);
  check_blocks(context, check, blocks, weight.sizes[-1]);
  check.shape("weight", weight, {blocks.sizes[0], weight.sizes[-1]});
}

}  // namespace

QuantizedMatrix matrix_of(const Tensor& blocks) {
  const int bits = blocks.sizes[2] == QuantizedMatrix::block_bytes(4) ? 4 : 8;
  return {static_cast<std::uint8_t*>(blocks.data), blocks.sizes[0], blocks.sizes[1], bits};
}

Index check_frozen_layer(const Context& context, const Check& check, const Tensor& input, const Tensor& weight,
                         const Optional& bias) {
  if (!is_quantized(weight)) return check.layer(input, weight, bias);
  check.least_rank("input", input, 1);
  check_blocks(context, check, weight, input.sizes[-1]);
  check.shape("bias", bias, {weight.sizes[0]});
  return weight.sizes[0];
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

}  // namespace imbrex::ops
