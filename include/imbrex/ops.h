// The operators. The caller supplies the outputs, which must not overlap the inputs or each other.
//
// Each tensor is float32, bfloat16 or float16 and may have any strides, unless a comment says otherwise. Arithmetic
// is in float32, as statistics should be. Every argument is checked before anything is written: ArgumentError for a
// wrong one, std::out_of_range for a wrong index. On a GPU, no call waits: a wrong index is a device-side assertion,
// and a product of float32 with a 16-bit type is computed in that type.
#pragma once

#include <optional>
#include <vector>

#include "imbrex/compiled.h"

#pragma GCC visibility push(default)

namespace imbrex::ops {

using Optional = std::optional<Tensor>;

// The inputs broadcast to `out`. In the host's memory, `copy` also takes two tensors of any one type, such as int64.
void copy(const Context& context, const Tensor& input, const Tensor& out);
void add(const Context& context, const Tensor& input, const Tensor& other, float alpha, const Tensor& out);
void mul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out);

// Evaluates a formula of inputs that broadcast to a matrix of `sizes`, on a CPU. Each row of the int64 matrix `steps`
// holds a tile::FormulaStep: an operation and three operands.
void evaluate_formula(const Context& context, const std::vector<Tensor>& inputs, const Tensor& steps, const Dims& sizes,
                      const Tensor& out);

// The reverse of broadcasting: sums over the axes where `out` has size one, or has no axis.
void sum(const Context& context, const Tensor& input, const Tensor& out);

enum class Activation : std::uint8_t { gelu, gelu_tanh, silu };

// function(input), or as a gate, function(input) * gain
struct Activated {
  Activation function;
  Tensor input;
  Optional gain = {};
};

void activate(const Context& context, const Activated& activated, const Tensor& out);
void activate_backward(const Context& context, const Activated& activated, const Tensor& dout, const Tensor& dinput,
                       const Optional& dgain);

// An element's fate depends on the seed and on its number in the order of the axes, and on nothing else.
struct Dropout {
  double probability = 0;
  Optional seed = {};  // The seed is one int64. It may be absent if the probability is zero.

  // Rows that were packed together keep their numbers if this int64 tensor says, for each, how many rows before it were
  // left out. Attention does not take it.
  Optional skipped_rows = {};
};

// The same on the gradient is the backward pass.
void dropout(const Context& context, const Tensor& input, const Dropout& dropout, const Tensor& out);

// Computes out = input * cos + (-b, a) * sin, or that map's transpose. The halves of input's last axis are a and b.
void rotary(const Context& context, const Tensor& input, const Tensor& cos, const Tensor& sin, bool transposed,
            const Tensor& out);

// `indices` is int64. The row of `padding_index`, if there is one, gets a gradient of zero.
void embedding(const Context& context, const Tensor& indices, const Tensor& weight, const Tensor& out);
void embedding_backward(const Context& context, const Tensor& dout, const Tensor& indices, Index padding_index,
                        const Tensor& dweight);

// Picks rows, taking all of the input's axes but the last as one. `indices` is int64, and -1 gives a row of zeros.
void gather_rows(const Context& context, const Tensor& input, const Tensor& indices, const Tensor& out);

// 1 for each row that holds anything but zeros, and otherwise 0.
void find_nonzero_rows(const Context& context, const Tensor& input, const Tensor& flags);

// out[b, t, c] = bias[c] + the sum over taps k of weight[k, c] input[b, t + k - padding, c], where the input is zero
// beyond its ends. `out` may have any length. The input's gradient is the same map with the taps reversed.
void depthwise_conv(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
                    Index padding, const Tensor& out);
void depthwise_conv_backward(const Context& context, const Tensor& dout, const Tensor& input, Index padding,
                             const Tensor& dweight);

// The axes before the last two broadcast.
void matmul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out);

// out = input weight^T + bias. Below Precision::highest, a CPU may round the weight to bfloat16 if the input has that
// type, and keeps it packed if the context has a weight cache. That holds for every form of the layer.
void linear(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias, const Tensor& out);

struct Projection {
  Tensor weight;
  Optional bias;
  Tensor out;
};

// Several linear layers on one input. Each gives the bits that it gives alone.
void projections(const Context& context, const Tensor& input, const std::vector<Projection>& layers);

// Multiplies each group of the input's rows by its own matrix of `weight`, which is [groups, inputs, outputs]. The
// int32 `offsets` say where each group ends. An empty group's matrix is not read, and rows after the last group give
// zeros. The target must use the host's memory.
void grouped_mm(const Context& context, const Tensor& input, const Tensor& weight, const Tensor& offsets,
                const Tensor& out);

// At Precision::int8, a layer's input can be kept for its weight's gradient in a quarter of the room: a dense uint8
// tensor that stands for it in `linear_backward`. It suits gradients that lie as `weight` does, in this process. Its
// size is zero where that product would not be in int8. `round_input` returns false if the input has to be kept
// as it is: when it is not finite, or when the error guard expects too large an error in a column of the gradient.
Index rounded_input_bytes(const Context& context, const Tensor& input, const Tensor& weight);
bool round_input(const Context& context, const Tensor& input, const Tensor& weight, const Tensor& rounded);

// Also applies the activation, in the epilogue. Only a backward pass needs `out`, the result before the activation.
void linear_activate(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
                     Activation activation, const Optional& out, const Tensor& activated);

// Only the gradients that are given are computed.
struct LinearGradients {
  Optional input, weight, bias;
};

// The input's gradient needs `weight`, and the weight's needs `input`. Rows of `dout` that are all zero are
// skipped, so an infinity in that row of `input` does not turn the weight's gradient into NaN, unless it is rounded.
// The input's gradient is added to `accumulated`, if that is given.
void linear_backward(const Context& context, const Tensor& dout, const Optional& input, const Optional& weight,
                     const LinearGradients& gradients, const Optional& accumulated = {});

// Through a linear layer and the activation before it, whose value is computed again in the epilogue.
void activated_linear_backward(const Context& context, const Tensor& dout, const Activated& activated,
                               const Tensor& weight, const LinearGradients& gradients, const Optional& dgain);

// On a CPU, a weight of finite numbers as contiguous uint8 of [outputs, ceil(inputs / 32), bytes]. The blocks have 18
// bytes for 4 bits, or 34 for 8.
void quantize(const Context& context, const Tensor& weight, const Tensor& blocks);

// Says how a quantised weight is stored. In the formats of other libraries, a block is 16 bytes that hold the 4-bit
// codes of 32 inputs, and the scales lie in a contiguous tensor of their own.
enum class BlockFormat : std::uint8_t {
  own,    // `quantize` writes it.
  mxfp4,  // The scales are uint8, one for each block.
  nf4,    // This and the next are bitsandbytes'. The scales are a vector of float32, each for a power of two of blocks.
  fp4,
};

// A weight that gets no gradient. It is quantised if its values are uint8.
struct FrozenWeight {
  FrozenWeight(const Tensor& values = {}, const Optional& scales = {}, BlockFormat format = BlockFormat::own)
      : values(values), scales(scales), format(format) {}

  Tensor values;
  Optional scales;
  BlockFormat format;
};

// Widens a quantised weight. Both may have further axes before the outputs, as a stack of experts has.
void dequantize(const Context& context, const FrozenWeight& blocks, const Tensor& weight);

// Widens the rows of a quantised table that the int64 `indices` choose.
void quantized_embedding(const Context& context, const Tensor& indices, const FrozenWeight& table, const Tensor& out);

// Decodes scales that bitsandbytes has quantised in their turn, as levels[codes[i]] * factors[i / 256] + offset. The
// codes are uint8, and the rest is float32. All are contiguous vectors, but `offset` has no axis.
void nested_scales(const Context& context, const Tensor& codes, const Tensor& levels, const Tensor& factors,
                   const Tensor& offset, const Tensor& scales);

// A linear layer whose weight gets no gradient, and may be quantised.
void frozen_linear(const Context& context, const Tensor& input, const FrozenWeight& weight, const Optional& bias,
                   const Tensor& out);
void frozen_linear_backward(const Context& context, const Tensor& dout, const FrozenWeight& weight,
                            const Tensor& dinput);

// Does as `grouped_mm` does, with a stack of quantised weights, which is [groups, outputs, blocks, bytes].
void quantized_grouped_mm(const Context& context, const Tensor& input, const FrozenWeight& stack, const Tensor& offsets,
                          const Tensor& out);
void quantized_grouped_mm_backward(const Context& context, const Tensor& dout, const FrozenWeight& stack,
                                   const Tensor& offsets, const Tensor& dinput);

// A low-rank adapter, which adds hidden up^T to a layer's result.
struct Lora {
  Optional dropped;  // This is the adapter's input, if that is not the layer's.
  Tensor down, up;
  float scale;
  Tensor hidden;  // It holds scale * input down^T, in contiguous float32, for the backward pass.
};

struct FrozenLayer {
  FrozenWeight weight;
  Optional bias;
  std::optional<Lora> lora;
  Optional out = {};  // Without it, only the adapter's `hidden` is computed, and has the same bits.
};

// Applies several `frozen_linear` layers to one input. Each gives the bits that it gives alone.
void frozen_layers(const Context& context, const Tensor& input, const std::vector<FrozenLayer>& layers);

struct LoraGradients {
  Optional dropped;
  Tensor down, up;
};

struct FrozenLayerBackward {
  FrozenLayer layer;
  Tensor dout;
  std::optional<LoraGradients> gradients;  // They are given if the layer has an adapter.
};

// The layers were applied to `tensor`, or to its activation as in `Activated` if there is a `function`.
struct FrozenInput {
  Optional tensor;    // Only an activation, and an adapter with no input of its own, need it.
  Optional gradient;  // It gets the sum over all the layers. Only an activation needs it.
  std::optional<Activation> function = {};
  Optional gain = {}, dgain = {};
};

void frozen_layers_backward(const Context& context, const FrozenInput& input, std::vector<FrozenLayerBackward> layers);

// Layer norm, or RMS norm if it is not centred.
struct Norm {
  Tensor input;
  Dims shape;  // These are the input's last sizes, over which it is normalised.
  Optional weight, bias;
  float epsilon;
  bool centred;
  Tensor mean, rstd;  // The forward pass writes one of each for each row, and the backward pass reads them.
};

struct NormGradients {
  Optional input, dropped, weight, bias;  // `dropped` is the input's, after dropout
};

void norm(const Context& context, const Norm& norm, const Tensor& out);

// total = dropout(input) + residual, and out = norm(total). The total is stored only if it is given.
void add_norm(const Context& context, const Norm& norm, const Dropout& dropout, const Tensor& residual,
              const Optional& total, const Tensor& out);

// After `add_norm`, the input is its `total`, and `dskip` is the gradient of the total's other uses.
void norm_backward(const Context& context, const Norm& norm, const Dropout& dropout, const Tensor& dout,
                   const Optional& dskip, const NormGradients& gradients);

void softmax(const Context& context, const Tensor& input, int axis, const Tensor& out);
void softmax_backward(const Context& context, const Tensor& dout, const Tensor& out, int axis, const Tensor& dinput);

enum class Reduction : std::uint8_t { none, mean, sum };

struct CrossEntropy {
  Tensor input;     // The classes are its second axis, or its only one.
  Tensor target;    // It is int64, and has the input's shape without the classes.
  Optional weight;  // Each class has one weight.
  Index ignore_index = -100;
  float label_smoothing = 0;
  Reduction reduction = Reduction::mean;
};

// `statistics` has the target's shape and an axis of 3, and is kept for the backward pass.
void cross_entropy(const Context& context, const CrossEntropy& problem, const Tensor& loss, const Tensor& statistics);
void cross_entropy_backward(const Context& context, const CrossEntropy& problem, const Tensor& statistics,
                            const Tensor& dloss, const Tensor& dinput);

// The cross-entropy of linear(loss.input, weight, bias), whose classes are its last axis.
struct LinearCrossEntropy {
  CrossEntropy loss;
  Tensor weight;  // It may be what `quantize` has made.
  Optional bias;
  float soft_cap = 0;  // If it is not zero, the logits become soft_cap * tanh(logits / soft_cap).
};

void linear_cross_entropy(const Context& context, const LinearCrossEntropy& problem, const Tensor& loss,
                          const Tensor& statistics);
void linear_cross_entropy_backward(const Context& context, const LinearCrossEntropy& problem, const Tensor& statistics,
                                   const Tensor& dloss, const LinearGradients& gradients);

// Both passes of a mean or a sum, with three products instead of four. The gradients are those of the loss.
void linear_cross_entropy_with_gradients(const Context& context, const LinearCrossEntropy& problem, const Tensor& loss,
                                         const Tensor& statistics, const LinearGradients& gradients);

struct Attention {
  Tensor query, key, value;  // [..., heads, length, size]; the axes before the last two broadcast
  Optional mask;             // It is boolean, or is added to the scores.
  float scale = 1;
  bool causal = false;
  bool grouped = false;  // Several query heads may then share a key and value head.
  Dropout dropout = {};
  BoundKernel modifier = {};  // It changes the scores, and comes from imbrex/kernel.h.

  // If this int64 [batch, length] tensor is there, the padding has been left out: query, key and value are
  // [1, heads, rows, size], and it has each token's row, or -1 for padding. The rows are in the tokens' order, and no
  // sequence has padding between two real tokens. A token attends only to the real tokens of its own sequence. The mask
  // and dropout still go by the padded shape. It needs a CPU's own target, and takes no modifier.
  Optional places = {};
};

struct AttentionGradients {
  Tensor query, key, value;
  Optional mask;
};

// `statistics` is [..., heads, 2, queries], and is kept for the backward pass.
void attention(const Context& context, const Attention& problem, const Tensor& out, const Tensor& statistics);
void attention_backward(const Context& context, const Attention& problem, const Tensor& out, const Tensor& statistics,
                        const Tensor& dout, const AttentionGradients& gradients);

// For each token in turn, with S a head's state:
//   residual = value - decay key^T S,   S = decay S + key (beta residual)^T,   out = query^T S
// It runs on CPUs only.
struct DeltaRule {
  Tensor query, key;       // [batch, length, heads, key size]
  Tensor decay, beta;      // [batch, length, heads]
  Optional initial_state;  // [batch, heads, key size, value size], or zeros
  Tensor residual;         // It has the value's shape. The forward pass writes it, and the backward pass reads it.
};

struct DeltaRuleGradients {
  Tensor query, key, delta, initial_state;  // `delta` is beta residual
};

void delta_rule(const Context& context, const DeltaRule& problem, const Tensor& value, const Tensor& out,
                const Tensor& final_state);
void delta_rule_backward(const Context& context, const DeltaRule& problem, const Tensor& dout,
                         const Optional& dfinal_state, const DeltaRuleGradients& gradients);

struct AdamWOptions {
  double rate = 1e-3, beta1 = 0.9, beta2 = 0.999, epsilon = 1e-8, weight_decay = 1e-2;
  bool maximize = false;
};

struct AdamWState {
  Tensor exp_avg, exp_avg_sq;
  Optional max_exp_avg_sq = {};  // Only AMSGrad has it.
  double step = 1;               // It numbers this update, from 1.
  Optional compensation = {};    // It holds what rounding has kept from a 16-bit parameter so far.
};

// Updates the parameter and its state in place.
void adamw(const Context& context, const AdamWOptions& options, const Tensor& parameter, const Tensor& gradient,
           const AdamWState& state);

struct AdamWUpdate {
  Tensor parameter, gradient;
  AdamWState state;
};

// Updates many parameters, in one parallel region on a CPU and in few launches on a GPU. Updates that share memory
// run in the list's order. If one is refused, none is updated.
void adamw_all(const Context& context, const AdamWOptions& options, const std::vector<AdamWUpdate>& updates);

// Each step turns X into (a I + b G + c G G) X, where G = X X^T.
struct NewtonSchulz {
  float a, b, c;
  Index steps;
  float epsilon;  // X is first divided by its norm, or by this if it is larger.
};

// Runs Muon's iteration in place, on a contiguous batch of float32 matrices. It is not for a GPU.
void orthogonalise(const Context& context, const NewtonSchulz& options, const Tensor& matrices);

}  // namespace imbrex::ops

#pragma GCC visibility pop
