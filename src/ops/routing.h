// Does the bookkeeping that sends a few tokens to their experts, so that a plan need not return to Python for it.
//
// Each function gives the result of PyTorch's operator of that name. They run on the calling thread, in the host's
// memory, and are meant for short lists. Every list has one dimension, and indices are int64.
#pragma once

#include "imbrex/ops.h"

namespace imbrex::ops {

// Sorts in ascending order. `order` gets the place that each index came from.
void sort_indices(const Context& context, const Tensor& input, bool is_stable, const Tensor& out, const Tensor& order);

// The divisor must be positive.
void floor_divide_indices(const Context& context, const Tensor& input, Index divisor, const Tensor& out);

void indices_to_float(const Context& context, const Tensor& input, const Tensor& out);

// Counts the float32 elements in bins of equal width from `low` to `high`. `out` has a float32 for each bin.
void histogram(const Context& context, const Tensor& input, float low, float high, const Tensor& out);

// Truncates each float32 count, and writes the running sums as int32.
void accumulate_counts(const Context& context, const Tensor& input, const Tensor& out);

// Computes out = input[indices]. A negative index counts from the end.
void index_rows(const Context& context, const Tensor& input, const Tensor& indices, const Tensor& out);

// Computes out[indices] = input, and leaves the other rows as they are.
void index_copy_rows(const Context& context, const Tensor& input, const Tensor& indices, const Tensor& out);

}  // namespace imbrex::ops
