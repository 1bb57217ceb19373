// What attention does between its matrix products.
//
// `scores` is a block of each of some rows. Whether a per-row value V is one float or a vector over
// several rows is the target's business.
#pragma once

#include "imbrex/kernels/dropout.h"
#include "imbrex/tile/dual.h"

namespace imbrex::kernels {

// What turns the difference of two scores into a weight. A target may bring a faster one, with the scale folded in.
struct SoftmaxExp {
  template <class X>
  IMBREX_KERNEL auto operator()(X x) const {
    return exp(x);
  }
};

template <class T>
struct Attention {
  using Plain = Attention;
  static constexpr bool modifies = false;
  static constexpr float least_ordinary_score = -1e20F;
  float scale;
  bool causal;
  double dropout_probability;
  Index scores_per_head = 0;
  std::uint64_t seed = 0;

  IMBREX_KERNEL void reseed(std::uint64_t value) { seed = value; }

  // The heads share the mask that dropout would draw for the tensor of all their weights, so attention that is written
  // out by hand can be fused. A stream repeats after 2^32 draws, and the heads beyond that go on with the next.
  IMBREX_KERNEL DropoutFactor dropout_of(Index head) const {
    const Index first = head * scores_per_head;
    return DropoutFactor(dropout_probability, Random(seed, first >> 32)).after(first);
  }

  // How many of `keys` the first `queries` can see between them.
  IMBREX_KERNEL Index visible_keys(Index queries, Index keys) const {
    return causal && queries < keys ? queries : keys;
  }

  template <class Scores, class Query, class Keys>
  IMBREX_KERNEL static void causal_mask(Scores scores, Query query, Keys keys) {
    store(scores = where(keys > query, -infinity, scores));
  }

  template <class Flags>
  IMBREX_KERNEL static auto bias_of_flags(Flags flags) {
    return where(flags == 0.F, -infinity, 0.F);
  }

  // How many keys could have any weight. Models also mask with the lowest float, which hides a key
  // only if the row has an ordinary score elsewhere.
  template <class Bias, class V>
  IMBREX_KERNEL static V count_live(Bias bias, V maximum) {
    constexpr float lowest = -3.40282347e38F;
    const V hidden_below = where(maximum > least_ordinary_score, V(-1e30F), V(lowest));
    return row_sum(where(hidden_below > bias, 0.F, 1.F));
  }

  // One step of the online softmax. Turns scores into weights relative to the new maximum, and returns
  // the factor by which all earlier weights must be rescaled.
  template <class Scores, class V, class Positions, class Exp = SoftmaxExp>
  IMBREX_KERNEL static V online_softmax_step(Scores scores, V& maximum, V& sum, DropoutFactor dropout,
                                             Positions positions, Exp exponential = {}) {
    const V top = max(row_max(scores), maximum), shift = finite_shift(top);
    const V rescale = exponential(maximum - shift);
    sum = fma(sum, rescale, row_sum(scores = exponential(scores - shift)));
    maximum = top;
    if (dropout.drops()) store(scores = scores * dropout(positions));
    return rescale;
  }

  // A row that sees no key gives zeros.
  template <class V>
  IMBREX_KERNEL static V inverse_sum(V sum) {
    return where(sum == 0.F, V(0.F), 1.F / sum);
  }

  // Turns scores into the weights that met the values, and those weights' gradients into the scores'.
  template <class Scores, class V, class Positions, class Exp = SoftmaxExp>
  IMBREX_KERNEL static void differentiate(Scores scores, Scores gradients, V maximum, V sum, V out_dot_dout,
                                          DropoutFactor dropout, Positions positions, Exp exponential = {}) {
    const auto probability = probabilities(scores, finite_shift(maximum), inverse_sum(sum), exponential);
    through_softmax(probability, scores, gradients, out_dot_dout, dropout, positions);
  }

  // Its two halves, for a target that takes the first while the gradients are still being multiplied.
  template <class Scores, class V, class Exp>
  IMBREX_KERNEL static auto probabilities(Scores scores, V shift, V inverse, Exp exponential) {
    return exponential(scores - shift) * inverse;
  }

  template <class Probabilities, class Scores, class V, class Positions>
  IMBREX_KERNEL static void through_softmax(Probabilities probability, Scores scores, Scores gradients, V out_dot_dout,
                                            DropoutFactor dropout, Positions positions) {
    if (dropout.drops()) {
      const auto factor = dropout(positions);
      store(scores = probability * factor, gradients = probability * (gradients * factor - out_dot_dout));
    } else {
      store(scores = probability, gradients = probability * (gradients - out_dot_dout));
    }
  }

  // Through a modifier. What is masked stays zero, whatever the slope is there.
  template <class V>
  IMBREX_KERNEL static auto through_slope(V gradient, V slope) {
    return where(gradient == 0.F, gradient, gradient * slope);
  }

  template <class V>
  IMBREX_KERNEL static V finite_shift(V maximum) {
    return where(maximum == -infinity, V(0.F), maximum);
  }
};

// Each scaled score passes through `modifier(score, head, query, key)` before it meets the masks.
template <class Modifier>
struct ModifiedAttention : Attention<float> {
  static constexpr bool modifies = true;
  Modifier modifier;

  template <class V>
  IMBREX_KERNEL V modify(V score, Index head, V query, V key) const {
    return modifier(score, head, query, key);
  }

  template <class V>
  IMBREX_KERNEL Dual<V> modify_with_slope(V score, Index head, V query, V key) const {
    return modifier(Dual<V>(score, 1.F), head, Dual<V>(query), Dual<V>(key));
  }
};

}  // namespace imbrex::kernels
