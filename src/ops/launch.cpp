#include "ops/launch.h"

#include <algorithm>

#include "imbrex/runtime.h"
#include "imbrex/tile/cpu/low_rank_work.h"
#include "imbrex/tile/cpu/shared_input_work.h"
#include "ops/thin_products.h"

namespace imbrex::ops {
namespace {

using tile::column_axis;
using tile::Role;
using tile::row_axis;

// If an operand is adjacent along some other axis than the last, tiles should span that axis too.
void choose_row_axis(tile::Work& work, int operands) {
  for (int i = 0; i < operands; ++i) {
    const Index* strides = work.operands[i].strides;
    const auto axis = std::find(strides, strides + row_axis, 1) - strides;
    if (axis == row_axis || work.operands[i].data == nullptr || strides[column_axis] <= 1) continue;
    std::swap(work.shape.sizes[axis], work.shape.sizes[row_axis]);
    for (int j = 0; j < operands; ++j) std::swap(work.operands[j].strides[axis], work.operands[j].strides[row_axis]);
    return;
  }
}

constexpr Index few_rows = 16;  // of A, which a schedule may read many times and where they lie

// A view whose rows are `columns` adjacent elements. Only the roles that schedules convert keep a 16-bit type.
tile::View dense_rows(const Context& context, Staging& staging, const Tensor& tensor, Index columns, Role role) {
  const bool type_suits = !tensor.is_half() || role == Role::in || role == Role::out ||
                          (role == Role::per_column && target_of(context).traits.converts_all_operands);
  if (type_suits && has_dense_rows(tensor) && tensor.rank() > 0 && tensor.sizes[-1] == columns) return view_of(tensor);
  if (is_written(role)) return view_of(staging.stand_in(tensor, tensor.sizes));
  const Tensor dense =
      staging.empty(tensor.sizes.without_last(std::min(tensor.rank(), 1)) + Dims{columns}, tensor.dtype);
  copy(context, tensor, dense);
  return view_of(dense);
}

Pair<NumberFormat> operand_formats(const Context& context, NumberFormat of_a, bool flips) {
  constexpr NumberFormat of_b = NumberFormat::e4m3;
  if (of_a == NumberFormat::float32 || of_a == NumberFormat::int8) return {of_a, of_a};
  if (!gpu_has_fp8(context)) throw ArgumentError("FP8 products need a Hopper GPU, and code for sm_90a");
  return flips ? Pair<NumberFormat>{of_b, of_a} : Pair<NumberFormat>{of_a, of_b};
}

// C^T = B^T A^T, so an output that lies by columns needs no copy.
bool is_flipped(const Gemm& product) {
  if (product.quantized_b) return false;
  return !product.bias_or_c && !has_dense_rows(product.c) && has_dense_rows(product.c.transposed());
}

tile::GemmWork work_of(const Context& context, const Gemm& product, bool flips) {
  tile::GemmWork work;
  work.result.shape = shape_of((flips ? product.c.transposed() : product.c).sizes);
  work.result.seed = product.seed;
  work.size_k = product.a.sizes[-1];
  work.a = view_of(flips ? product.b.transposed() : product.a);
  if (!product.quantized_b) work.b = view_of(flips ? product.a.transposed() : product.b);
  work.quantized_b = product.quantized_b ? &*product.quantized_b : nullptr;
  work.transposes_quantized_b = product.transposes_quantized_b;
  work.sums_b = flips;
  work.is_lower_triangle = product.is_lower_triangle && !flips;
  work.is_forward = product.is_forward && !flips;
  work.b_is_weight = product.b_is_weight && !flips;
  work.formats = operand_formats(context, product.format, flips);
  work.packed_a = flips ? product.packed_b : product.packed_a;
  work.packed_b = flips ? product.packed_a : product.packed_b;
  return work;
}

// Makes `work` add the product's update to `result`. `room` has to last as long as the work.
void add_update(const Context& context, Staging& staging, const Gemm& product, bool flips, const Tensor& result,
                tile::GemmWork& work, tile::LowRankUpdate& room) {
  const Tensor left = flips ? product.update->right.transposed() : product.update->left;
  const Tensor right = flips ? product.update->left.transposed() : product.update->right;
  if (target_of(context).traits.has_cpu_kernels) {
    room = update_for_cpu(staging, left, right);
    work.update = &room;
  } else {  // The thin product writes the result first, and the large one adds to it.
    gemm(context, {left, right, result, product.bias_or_c});
    work.bias_or_c = view_of(result);
  }
}

}  // namespace

Index packed_bytes(const Context& context, const Gemm& product, bool of_a) {
  const auto bytes = target_of(context).packed_bytes;
  if (!bytes || product.format != NumberFormat::int8 || product.c.elements() == 0) return 0;
  const bool flips = is_flipped(product);
  const tile::GemmWork work = work_of(context, product, flips);
  return bytes(context, work.result.shape, work.size_k, of_a != flips);
}

void pack_ahead(const Context& context, const Gemm& product) {
  target_of(context).pack_ahead(context, work_of(context, product, is_flipped(product)));
}

void share_input(const Context& context, const Gemm& product, const std::function<void(const Context&)>& use) {
  const auto share = target_of(context).share_input;
  if (!share || product.c.elements() == 0) return use(context);
  const auto run = [](const void* state, const Context& sharing) { (*static_cast<decltype(&use)>(state))(sharing); };
  share(context, {work_of(context, product, is_flipped(product)), run, &use});
}

void map(const Context& context, const Kernel<tile::Work>& kernel, Operands operands, const std::uint64_t* seed) {
  tile::Work work{shape_of(std::prev(operands.end())->value().sizes), {}, seed};
  if (work.shape.elements() == 0) return;
  int count = 0;
  for (const Optional& operand : operands) work.operands[count++] = view_of(operand);
  simplify(work, count, count - 1, max_rank);
  choose_row_axis(work, count);
  kernel(context, work);
}

void rows(const Context& context, const Kernel<tile::Work>& kernel, const Dims& sizes, Operands operands,
          const std::uint64_t* seed) {
  tile::Work work{shape_of(sizes), {}, seed};
  Staging staging(context);
  int count = 0;
  for (const Optional& operand : operands) {
    const Role role = kernel.role(count);
    tile::View& view = work.operands[count++];
    if (!operand) continue;
    if (sizes.product() == 0) {
      if (is_written(role)) fill(context, *operand, 0);
    } else if (role == Role::table) {
      const Tensor table = has_dense_rows(*operand) ? *operand : staging.dense_copy(*operand);
      view = view_of(table);
      std::fill_n(view.strides, max_rank, 0);
      view.strides[column_axis] = table.strides[0];
    } else if (role == Role::per_row || role == Role::per_row_out) {
      view = view_of(
          (is_written(role) ? staging.out_in_float(*operand) : staging.in_float(*operand)).unsqueezed(operand->rank()));
    } else {
      view = dense_rows(context, staging, *operand, sizes[-1], role);
    }
  }
  if (sizes.product() == 0) return;
  // A sum for each matrix needs its rows to stay where they are.
  bool sums_apart = false;
  for (int i = 0; i < count; ++i) {
    sums_apart |= kernel.role(i) == Role::column_sum && work.operands[i].distinct_matrices(work.shape) > 1;
  }
  simplify(work, count, 0, sums_apart ? row_axis : column_axis);
  kernel(context, work);
  staging.finish();
}

void gemm(const Context& context, const Gemm& product, const Kernel<tile::GemmWork>& epilogue, Operands operands) {
  const Tensor& c = product.c;
  if (c.elements() == 0) {
    if (product.a_row_sums) sum(context, product.a, product.a_row_sums->unsqueezed(1));
    return;
  }
  Staging staging(context);
  const bool flips = operands.size() == 0 && is_flipped(product);
  if (flips) tile::complete_input(context);
  const Tensor out = flips ? c.transposed() : c, a = flips ? product.b.transposed() : product.a;
  const bool narrows =
      operands.size() == 0 && out.is_half() && !target_of(context).traits.converts_all_operands;  // in an epilogue
  const Tensor result = narrows               ? staging.empty(out.sizes)
                        : has_dense_rows(out) ? staging.from_schedule(out)
                                              : staging.stand_in(out, out.sizes);

  tile::GemmWork work = work_of(context, product, flips);
  if (a.sizes[-2] <= few_rows && a.data != nullptr) work.a = view_of(staging.for_schedule(a));
  if (product.bias_or_c)
    work.bias_or_c = dense_rows(context, staging, *product.bias_or_c, c.sizes[-1], Role::per_column);
  if (work.size_k == 0) work.a = work.b = {};
  tile::LowRankUpdate update;
  if (product.update) add_update(context, staging, product, flips, result, work, update);
  if (product.a_row_sums) {
    work.bias_gradient =
        static_cast<float*>(dense_rows(context, staging, *product.a_row_sums, c.sizes[-2], Role::column_sum).data);
  }
  int count = 0;
  work.result.operands[count++] = view_of(result);
  for (const Optional& operand : operands)
    work.result.operands[count++] = view_of(operand && operand->data == c.data ? result : operand);
  if (narrows) {
    work.result.operands[count] = view_of(out);
    target_of(context).launch(context, kernels::Copy<float>{}, work);
  } else {
    epilogue(context, work);
  }
  staging.finish();
}

}  // namespace imbrex::ops
