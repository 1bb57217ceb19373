// Applies a linear layer to each group of rows, as the experts of a mixture have.
#include <algorithm>

#include "ops/check.h"
#include "ops/weight_products.h"

namespace imbrex::ops {

void grouped_mm(const Context& context, const Tensor& input, const Tensor& weight, const Tensor& offsets,
                const Tensor& out) {
  const Check check("grouped_mm");
  if (target_of(context).traits.has_device_memory) check.fail("the offsets must be in the host's memory");
  check.least_rank("input", input, 2);
  check.least_rank("weight", weight, 3);
  const Index rows = input.sizes[0], groups = weight.sizes[0];
  check.shape("input", input, {rows, weight.sizes[1]});
  check.shape("weight", weight, weight.sizes.last(3));
  check.shape("offs", offsets, {groups}, {DType::Kind::signed_integer, 32});
  check.shape("out", out, {rows, weight.sizes[2]});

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
    forward_product(context, input.narrowed(0, first, count),
                    {weight.selected(0, group).transposed(), {}, out.narrowed(0, first, count)});
    first += count;
  }
  if (first < rows) fill(context, out.narrowed(0, first, rows - first), 0);
}

}  // namespace imbrex::ops
