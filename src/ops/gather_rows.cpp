#include "ops/indices.h"
#include "ops/launch.h"

namespace imbrex::ops {

void gather_rows(const Context& context, const Tensor& input, const Tensor& indices, const Tensor& out) {
  const Check check("gather_rows");
  check.least_rank("input", input, 1);
  check.shape("out", out, indices.sizes + input.sizes.last(1));
  Staging staging(context);
  const Tensor table = staging.as_matrix(input);
  check_indices(context, check, "indices", indices, table.sizes[0], -1);
  rows(context, kernels::GatherRows<float>{}, out.sizes, {out, indices, table});
}

void find_nonzero_rows(const Context& context, const Tensor& input, const Tensor& flags) {
  const Check check("find_nonzero_rows");
  check.least_rank("input", input, 1);
  check.shape("flags", flags, input.sizes.without_last(1));
  rows(context, kernels::IsLive<float>{}, input.sizes, {input, flags});
}

}  // namespace imbrex::ops
