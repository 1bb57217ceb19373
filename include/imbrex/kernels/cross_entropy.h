// With class weights w, smoothing s and C classes, a row's loss is -sum_c share_c log p_c, where
// share_c = (1 - s) w_c [c = target] + s w_c / C.
#pragma once

#include "imbrex/kernels/vocabulary.h"
#include "imbrex/tile/functions.h"

namespace imbrex::kernels {

struct LossOptions {
  Index ignore_index;
  float smoothing;
};

// The largest logit and the log of the sum are kept apart: added, large logits would round the second away.
template <class T>
struct CrossEntropy : LossOptions {
  using Operands =
      List<In<T>, PerRow<Index>, PerColumn<T>, PerRowOut<float>, PerRowOut<float>, PerRowOut<float>, PerRowOut<float>>;

  template <class Row, class Weights>
  IMBREX_KERNEL void operator()(Row x, Index target, Weights weights, float& loss, float& weight, float& top_out,
                                float& log_sum_out) const {
    if (target == ignore_index) {
      loss = weight = top_out = log_sum_out = 0.F;
      return;
    }
    const float top = row_max(x), log_sum = log(row_sum(exp(x - top)));
    float total = (1.F - smoothing) * weights[target] * (top - x[target] + log_sum);
    if (smoothing > 0.F) total += smoothing * row_mean(weights * (top - x + log_sum));
    loss = total;
    weight = weights[target];
    top_out = top;
    log_sum_out = log_sum;
  }
};

template <class T>
struct CrossEntropyBackward : LossOptions {
  using Operands = List<PerRow<float>, In<T>, PerRow<Index>, PerColumn<T>, PerRow<float>, PerRow<float>, Out<T>>;

  template <class Row, class Weights, class Result>
  IMBREX_KERNEL void operator()(float dloss, Row x, Index target, Weights weights, float top, float log_sum,
                                Result dx) const {
    if (target == ignore_index) {
      store(dx = 0.F);
      return;
    }
    const auto probability = exp(x - top - log_sum);
    const float target_share = (1.F - smoothing) * weights[target];
    const auto hit = where(columns_of(x) == static_cast<std::uint32_t>(target), target_share, 0.F);
    const auto of_target = probability * target_share - hit;
    if (smoothing > 0.F) {
      const auto of_all = probability * row_sum(weights) - weights;
      store(dx = (of_target + of_all * (smoothing / row_length(x))) * dloss);
    } else {
      store(dx = of_target * dloss);
    }
  }
};

// Keeps logits within plus or minus `cap`.
template <class T>
struct SoftCap {
  using Operands = List<In<T>, Out<T>>;
  float cap;

  template <class V>
  IMBREX_KERNEL void operator()(V x, V& y) const {
    y = tanh(x * (1.F / cap)) * cap;
  }
};

template <class T>
struct SoftCapBackward {
  using Operands = List<In<T>, In<T>, Out<T>>;
  float cap;

  template <class V>
  IMBREX_KERNEL void operator()(V dy, V y, V& dx) const {
    dx = dy * (cap - y) * (cap + y) * (1.F / cap / cap);
  }
};

}  // namespace imbrex::kernels
