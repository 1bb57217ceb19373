#pragma once

#include "imbrex/ops.h"

namespace imbrex::ops {

// Turns the result of `attention` into what it would be with one more key for each query, whose score is in `sinks` and
// whose value is zero. `sinks` broadcasts to [..., heads, queries, 1]. The target must use the host's memory.
void apply_sinks(const Context& context, const Tensor& statistics, const Tensor& sinks, const Tensor& out);

}  // namespace imbrex::ops
