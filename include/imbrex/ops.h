// The operators. The caller supplies the outputs, which must not overlap the inputs or each other.
//
// Tensors are float32 and may have any strides, unless a comment says otherwise. Every argument is checked
// before anything is written: ArgumentError for a wrong one, std::out_of_range for a wrong index.
#pragma once

#include <optional>

#include "imbrex/tensor.h"
#include "imbrex/tile/context.h"

#pragma GCC visibility push(default)

namespace imbrex::ops {

using Optional = std::optional<Tensor>;

// The inputs broadcast to `out`.
void copy(const Context& context, const Tensor& input, const Tensor& out);
void add(const Context& context, const Tensor& input, const Tensor& other, float alpha, const Tensor& out);
void mul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out);

// The reverse of broadcasting: sums over the axes where `out` has size one, or has no axis.
void sum(const Context& context, const Tensor& input, const Tensor& out);

enum class Activation : std::uint8_t { gelu, gelu_tanh };
void activate(const Context& context, Activation activation, const Tensor& input, const Tensor& out);
void activate_backward(const Context& context, Activation activation, const Tensor& dout, const Tensor& input,
                       const Tensor& dinput);

// `seed` is one int64. The same seed on the gradient is the backward pass.
void dropout(const Context& context, const Tensor& input, double probability, const Tensor& seed, const Tensor& out);

// The axes before the last two broadcast.
void matmul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out);

// out = input weight^T + bias
void linear(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias, const Tensor& out);

// Computes the gradients that are given. `dinput` needs `weight`, and `dweight` needs `input`.
void linear_backward(const Context& context, const Tensor& dout, const Optional& input, const Optional& weight,
                     const Optional& dinput, const Optional& dweight, const Optional& dbias);

// `mean` and `rstd` have the input's shape without the normalised axes.
void layer_norm(const Context& context, const Tensor& input, const Dims& normalized_shape, const Optional& weight,
                const Optional& bias, float epsilon, const Tensor& out, const Tensor& mean, const Tensor& rstd);
void layer_norm_backward(const Context& context, const Tensor& dout, const Tensor& input, const Optional& weight,
                         const Tensor& mean, const Tensor& rstd, const Optional& dinput, const Optional& dweight,
                         const Optional& dbias);

void softmax(const Context& context, const Tensor& input, int axis, const Tensor& out);
void softmax_backward(const Context& context, const Tensor& dout, const Tensor& out, int axis, const Tensor& dinput);

enum class Reduction : std::uint8_t { none, mean, sum };

struct CrossEntropy {
  Tensor input;     // the classes are its second axis, or its only one
  Tensor target;    // int64, of the input's shape without the classes
  Optional weight;  // for each class
  Index ignore_index = -100;
  float label_smoothing = 0;
  Reduction reduction = Reduction::mean;
};

// `statistics` has the target's shape and an axis of 3, and is kept for the backward pass.
void cross_entropy(const Context& context, const CrossEntropy& problem, const Tensor& loss, const Tensor& statistics);
void cross_entropy_backward(const Context& context, const CrossEntropy& problem, const Tensor& statistics,
                            const Tensor& dloss, const Tensor& dinput);

struct Attention {
  Tensor query, key, value;  // [..., heads, length, size]; the axes before the last two broadcast
  Optional mask;             // boolean, or added to the scores
  float scale = 1;
  bool causal = false;
  bool grouped = false;  // several query heads may share a key and value head
  double dropout = 0;
  Optional seed;  // one int64, if there is dropout
};

struct AttentionGradients {
  Tensor query, key, value;
  Optional mask;
};

// `statistics` is [..., heads, 2, queries], and is kept for the backward pass.
void attention(const Context& context, const Attention& problem, const Tensor& out, const Tensor& statistics);
void attention_backward(const Context& context, const Attention& problem, const Tensor& out, const Tensor& statistics,
                        const Tensor& dout, const AttentionGradients& gradients);

struct AdamWOptions {
  double rate = 1e-3, beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8, weight_decay = 1e-2;
  bool maximize = false;
};

struct AdamWState {
  Tensor exp_avg, exp_avg_sq;
  Optional max_exp_avg_sq;  // for AMSGrad
  double step = 1;          // the number of this update, from 1
};

// Updates the parameter and its state in place.
void adamw(const Context& context, const AdamWOptions& options, const Tensor& parameter, const Tensor& gradient,
           const AdamWState& state);

}  // namespace imbrex::ops

#pragma GCC visibility pop
