// Applies a linear layer to each group of rows, as the experts of a mixture have.
#include <algorithm>

#include "ops/check.h"
#include "ops/quantized_weight.h"
#include "ops/weight_products.h"

namespace imbrex::ops {
namespace {

// Calls multiply(group, its rows of `from`, its rows of `to`) for each group that has rows, and zeroes the rest.
template <class Multiply>
void for_each_group(const Context& context, const Check& check, const Tensor& from, const Tensor& offsets, Index groups,
                    const Tensor& to, Multiply multiply) {
  check.shape("offs", offsets, {groups}, {DType::Kind::signed_integer, 32});
  const Index rows = from.sizes[0];
  Index first = 0, last_offset = 0;
  for (Index group = 0; group < groups; ++group) {
    const Index offset = static_cast<const std::int32_t*>(offsets.data)[group * offsets.strides[0]];
    if (offset < last_offset) {
      check.fail("offs must not decrease or be negative, but has " + std::to_string(offset) + " for group " +
                 std::to_string(group));
    }
    last_offset = offset;
    const Index count = std::min(offset, rows) - first;
    if (count == 0) continue;
    multiply(group, from.narrowed(0, first, count), to.narrowed(0, first, count));
    first += count;
  }
  if (first < rows) fill(context, to.narrowed(0, first, rows - first), 0);
}

// `inputs` has a column for each of the layers' inputs, and `outputs` for each of their outputs.
void check_stack(const Context& context, const Check& check, const FrozenWeight& stack, const Tensor& inputs,
                 const Tensor& outputs) {
  check.least_rank("input", inputs, 2);
  check.shape("input", inputs, inputs.sizes.last(2));
  check_blocks(context, check, stack, 4, inputs.sizes[1]);
  if (stack.scales && stack.scales->rank() != 3) check.fail("a stack must have a scale for each block");
  check.shape("out", outputs, {inputs.sizes[0], stack.values.sizes[1]});
}

FrozenWeight weight_of(const FrozenWeight& stack, Index group) {
  return {stack.values.selected(0, group), stack.scales ? stack.scales->selected(0, group) : Optional(), stack.format};
}

}  // namespace

void grouped_mm(const Context& context, const Tensor& input, const Tensor& weight, const Tensor& offsets,
                const Tensor& out) {
  const Check check("grouped_mm");
  if (target_of(context).traits.has_device_memory) check.fail("the offsets must be in the host's memory");
  check.least_rank("input", input, 2);
  check.least_rank("weight", weight, 3);
  check.shape("input", input, {input.sizes[0], weight.sizes[1]});
  check.shape("weight", weight, weight.sizes.last(3));
  check.shape("out", out, {input.sizes[0], weight.sizes[2]});
  for_each_group(context, check, input, offsets, weight.sizes[0], out,
                 [&](Index group, const Tensor& x, const Tensor& y) {
                   forward_product(context, x, {weight.selected(0, group).transposed(), {}, y});
                 });
}

void quantized_grouped_mm(const Context& context, const Tensor& input, const FrozenWeight& stack, const Tensor& offsets,
                          const Tensor& out) {
  const Check check("grouped_mm");
  check_stack(context, check, stack, input, out);
  for_each_group(context, check, input, offsets, stack.values.sizes[0], out,
                 [&](Index group, const Tensor& x, const Tensor& y) {
                   forward_product(context, x, {weight_of(stack, group), {}, y});
                 });
}

void quantized_grouped_mm_backward(const Context& context, const Tensor& dout, const FrozenWeight& stack,
                                   const Tensor& offsets, const Tensor& dinput) {
  const Check check("grouped_mm backward");
  check_stack(context, check, stack, dinput, dout);
  for_each_group(context, check, dout, offsets, stack.values.sizes[0], dinput,
                 [&](Index group, const Tensor& dy, const Tensor& dx) {
                   backward_product(context, dy, {weight_of(stack, group), {}, dx});
                 });
}

}  // namespace imbrex::ops
