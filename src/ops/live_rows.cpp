#include "ops/live_rows.h"

#include <algorithm>
#include <cmath>

namespace imbrex::ops {
namespace {

void gather(const Context& context, const Tensor& table, Index* indices, const Tensor& out) {
  gather_rows(context, table, Tensor::dense(indices, {out.sizes[0]}, int64), out);
}

}  // namespace

LiveRows::LiveRows(const Context& context, const std::vector<Tensor>& gradients, const std::vector<Tensor>& factors)
    : context_(context), staging_(context), total_(gradients[0].sizes[0]) {
  if (has_device_memory(context)) return;
  const Tensor flags = staging_.empty({static_cast<Index>(gradients.size()), total_});
  const auto* first = static_cast<const float*>(flags.data);
  Index searched = 0;
  const auto is_live = [&](Index row) {
    for (Index i = 0; i < searched; ++i) {
      if (first[i * total_ + row] != 0) return true;
    }
    return false;
  };
  const auto are_finite = [&](const Tensor& factor) { return dead_rows_are_finite(factor); };
  for (const Tensor& gradient : gradients) {
    find_nonzero_rows(context, gradient, Tensor::dense(static_cast<float*>(flags.data) + searched * total_, {total_}));
    ++searched;
    choose(is_live);
    // Gathering and scattering cost about a tenth of a layer's products.
    if (skips() && count_ > total_ - total_ / 8 && std::all_of(factors.begin(), factors.end(), are_finite))
      count_ = total_;
    if (!skips()) return;
  }
}

bool LiveRows::dead_rows_are_finite(const Tensor& matrix) {
  Staging staging(context_);
  const Tensor dead = staging.empty({total_ - count_, matrix.sizes[1]}), total = staging.empty({});
  gather(context_, matrix, live_ + count_, dead);
  sum(context_, dead, total);
  return std::isfinite(*static_cast<const float*>(total.data));
}

Tensor LiveRows::input(const Tensor& matrix) {
  if (!skips()) return matrix;
  Tensor live = empty(matrix.sizes[1]);
  live.dtype = matrix.dtype;
  gather(context_, matrix, live_, live);
  return live;
}

Tensor LiveRows::output(const Tensor& matrix) {
  if (!skips()) return matrix;
  outputs_.push_back({empty(matrix.sizes[1]), matrix});
  return outputs_.back().first;
}

void LiveRows::finish() {
  for (const auto& [live, matrix] : outputs_) gather(context_, live, places_, matrix);
  outputs_.clear();
}

}  // namespace imbrex::ops
