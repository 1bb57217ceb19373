#include "ops/attention_sinks.h"

#include <cmath>

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {

// A sink only adds to the softmax's sum, so it shrinks the whole result by one factor.
void apply_sinks(const Context& context, const Tensor& statistics, const Tensor& sinks, const Tensor& out) {
  const Check check("apply_sinks");
  if (target_of(context).traits.has_device_memory) check.fail("its tensors must be in the host's memory");
  check.least_rank("out", out, 2);
  const Index queries = out.sizes[-2];
  check.shape("statistics", statistics, out.sizes.without_last(2) + Dims{2, queries});
  if (statistics.is_half() || !is_contiguous(statistics)) check.fail("statistics must be contiguous, and in float32");
  Staging staging(context);
  const Tensor factors = staging.empty(out.sizes.without_last(1) + Dims{1});
  check.broadcasts("sinks", sinks, factors.sizes);
  copy(context, sinks, factors);
  auto* rows = static_cast<float*>(factors.data);
  for (Index row = 0; row < factors.elements(); ++row) {
    const float* own = static_cast<const float*>(statistics.data) + row / queries * 2 * queries + row % queries;
    const float maximum = own[0], sum = own[queries];
    rows[row] = sum / (sum + std::exp(rows[row] - maximum));
  }
  mul(context, out, factors, out);
}

}  // namespace imbrex::ops
