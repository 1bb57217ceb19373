#include "ops/quantized_weight.h"

#include <algorithm>
#include <array>

#include "ops/indices.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

using tile::CodeTable;
using tile::QuantizedMatrix;

// The products in int8 round each level to a multiple of 1 / `steps`.
constexpr CodeTable code_table(BlockFormat format, const std::array<float, 16>& levels, float steps) {
  const bool is_mxfp4 = format == BlockFormat::mxfp4;
  CodeTable table{static_cast<int>(format),      {}, /*has_first_code_high=*/!is_mxfp4,
                  /*has_power_scales=*/is_mxfp4, {}, 1 / steps};
  for (std::size_t code = 0; code < levels.size(); ++code) {
    table.levels[code] = levels[code];
    table.bytes[code] = static_cast<std::uint8_t>(levels[code] * steps + 128.5F);
  }
  return table;
}

// A code's top bit is its sign, and the others choose one of these sizes.
constexpr std::array<float, 16> with_signs(const std::array<float, 8>& sizes, float divisor) {
  std::array<float, 16> levels{};
  for (std::size_t code = 0; code < sizes.size(); ++code) {
    levels[code] = sizes[code] / divisor;
    levels[code + sizes.size()] = -levels[code];
  }
  return levels;
}

const CodeTable* table_of(BlockFormat format) {
  static constexpr CodeTable mxfp4 = code_table(BlockFormat::mxfp4, with_signs({0, 0.5, 1, 1.5, 2, 3, 4, 6}, 1), 2);
  static constexpr CodeTable fp4 = code_table(BlockFormat::fp4, with_signs({0, 0.0625, 8, 12, 4, 6, 2, 3}, 12), 120);
  static constexpr CodeTable nf4 =
      code_table(BlockFormat::nf4,
                 {-1, -0.6961928F, -0.52507305F, -0.39491749F, -0.28444138F, -0.18477343F, -0.091050036F, 0, 0.0795803F,
                  0.1609302F, 0.2461123F, 0.33791524F, 0.44070983F, 0.562617F, 0.72295684F, 1},
                 127);
  if (format == BlockFormat::own) return nullptr;
  return format == BlockFormat::mxfp4 ? &mxfp4 : format == BlockFormat::nf4 ? &nf4 : &fp4;
}

void check_target(const Context& context, const Check& check) {
  if (!target_of(context).traits.has_cpu_kernels) check.fail("quantised weights need a CPU's own target");
}

// Checks a tensor whose memory a kernel reads or writes as a plain array.
void check_array(const Check& check, const char* name, const Tensor& tensor, const Dims& sizes, DType type) {
  check.shape(name, tensor, sizes, type);
  if (tensor.is_half()) check.fail(name + std::string(" must be float32"));
  if (!is_contiguous(tensor)) check.fail(name + std::string(" must be contiguous"));
}

void widen(const Context& context, const FrozenWeight& weight, const Index* chosen, const Tensor& out) {
  if (out.elements() == 0) return;
  Staging staging(context);
  const Tensor rows = staging.as_output_matrix(out);
  target_of(context).dequantize(context, {matrix_of(weight), chosen, rows.sizes[0], rows.sizes[1], any_matrix(rows)});
  staging.finish();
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

}  // namespace

QuantizedMatrix matrix_of(const FrozenWeight& weight) {
  const Dims& sizes = weight.values.sizes;
  const CodeTable* table = table_of(weight.format);
  const int bits = table != nullptr || sizes[-1] == QuantizedMatrix::block_bytes(4) ? 4 : 8;
  QuantizedMatrix matrix{static_cast<std::uint8_t*>(weight.values.data), sizes.without_last(2).product(), sizes[-2],
                         bits, table};
  if (table == nullptr || !weight.scales) return matrix;
  matrix.scales = weight.scales->data;
  // Only one number of blocks for each scale gives that many scales, unless a single scale serves them all.
  while (matrix.scale_count() > std::max<Index>(1, weight.scales->elements())) ++matrix.scale_shift;
  return matrix;
}

void check_blocks(const Context& context, const Check& check, const FrozenWeight& weight, int rank, Index columns) {
  check_target(context, check);
  if (weight.values.rank() != rank) check.fail("a quantised weight must have " + std::to_string(rank) + " dimensions");
  const QuantizedMatrix matrix = matrix_of(weight);
  const Dims blocks = weight.values.sizes.without_last(2) + Dims{ceil_div(columns, QuantizedMatrix::block_size)};
  check.shape("a quantised weight for this input", weight.values, blocks + Dims{matrix.bytes_of(1)}, uint8);
  if (!is_contiguous(weight.values)) check.fail("a quantised weight must be contiguous");
  if (weight.scales.has_value() != (matrix.table != nullptr))
    check.fail("a weight has scales of its own if, and only if, it is in another library's format");
  if (!weight.scales) return;
  const bool are_powers = matrix.table->has_power_scales;
  check_array(check, "the blocks' scales", *weight.scales, are_powers ? blocks : Dims{matrix.scale_count()},
              are_powers ? uint8 : float32);
}

Index check_frozen_layer(const Context& context, const Check& check, const Tensor& input, const FrozenWeight& weight,
                         const Optional& bias) {
  if (!is_quantized(weight) && !weight.scales) return check.layer(input, weight.values, bias);
  check.least_rank("input", input, 1);
  check_blocks(context, check, weight, 3, input.sizes[-1]);
  check.shape("bias", bias, {weight.values.sizes[0]});
  return weight.values.sizes[0];
}

void quantize(const Context& context, const Tensor& weight, const Tensor& blocks) {
  const Check check("quantize");
  check.least_rank("weight", weight, 2);
  check_blocks(context, check, blocks, 3, weight.sizes[-1]);
  check.shape("weight", weight, {blocks.sizes[0], weight.sizes[-1]});
  each_panel(context, blocks, [&](Index first, const QuantizedMatrix& matrix, const Tensor& room) {
    copy_with_zeros_after(context, weight.narrowed(0, first, matrix.rows), room);
    target_of(context).quantize(context, static_cast<const float*>(room.data), matrix);
  });
}

void dequantize(const Context& context, const FrozenWeight& blocks, const Tensor& weight) {
  const Check check("dequantize");
  check.least_rank("weight", weight, 2);
  check_blocks(context, check, blocks, weight.rank() + 1, weight.sizes[-1]);
  check.shape("weight", weight, blocks.values.sizes.without_last(2) + weight.sizes.last(1));
  widen(context, blocks, nullptr, weight);
}

void quantized_embedding(const Context& context, const Tensor& indices, const FrozenWeight& table, const Tensor& out) {
  const Check check("embedding");
  check.least_rank("out", out, 1);
  check_blocks(context, check, table, 3, out.sizes[-1]);
  check.shape("out", out, indices.sizes + out.sizes.last(1));
  Staging staging(context);
  auto* chosen = staging.take<Index>(indices.elements());
  check_indices(context, check, "input", indices, table.values.sizes[0], {}, chosen);
  widen(context, table, chosen, out);
}

void nested_scales(const Context& context, const Tensor& codes, const Tensor& levels, const Tensor& factors,
                   const Tensor& offset, const Tensor& scales) {
  const Check check("nested_scales");
  const Index count = codes.elements();
  check_target(context, check);
  check_array(check, "codes", codes, {count}, uint8);
  check_array(check, "levels", levels, {256}, float32);
  check_array(check, "factors", factors, {ceil_div(count, tile::NestedScalesWork::group_size)}, float32);
  check_array(check, "offset", offset, {}, float32);
  check_array(check, "scales", scales, {count}, float32);
  if (count == 0) return;
  const auto floats = [](const Tensor& tensor) { return static_cast<float*>(tensor.data); };
  target_of(context).decode_nested_scales(context, {static_cast<const std::uint8_t*>(codes.data), floats(levels),
                                                    floats(factors), *floats(offset), count, floats(scales)});
}

}  // namespace imbrex::ops
