// An output layer and its loss, a chunk of rows at a time. A backward pass of its own computes the logits again.
#include <algorithm>

#include "ops/check.h"
#include "ops/cross_entropy.h"
#include "ops/indices.h"
#include "ops/launch.h"
#include "ops/linear.h"
#include "ops/live_rows.h"
#include "ops/quantized_weight.h"
#include "ops/weight_products.h"

namespace imbrex::ops {
namespace {

// The problem as matrices, without its ignored rows.
class Chunks {
 public:
  // `targets` are flat, and are overwritten.
  Chunks(const Context& context, const LinearCrossEntropy& problem, Index* targets)
      : context_(context),
        problem_(problem),
        staging_(context),
        all_input_(staging_.as_matrix(problem.loss.input)),
        targets_(targets),
        live_(context, all_input_.sizes[0], [&](Index row) { return targets_[row] != problem.loss.ignore_index; }),
        input_(live_.input(all_input_)) {
    for (Index number = 0; live_.skips() && number < live_.count(); ++number)
      targets_[number] = targets_[live_.row(number)];
  }

  LiveRows& live() { return live_; }

  // Calls visit(first row, the input's rows, their problem with the logits computed). There is at least one chunk.
  template <class Visit>
  void each(Visit visit) {
    // The weight is read for every chunk, and its gradient added to. That takes some hundred rows to amortise on a CPU,
    // and some thousand on a GPU.
    const bool is_gpu = has_device_memory(context_);
    const Index logits = (is_gpu ? 256 : 32) << 20, fewest_rows = is_gpu ? 2048 : 128, most_rows = is_gpu ? 16384 : 768;
    const Index classes = problem_.weight.sizes[0], count = live_.count();
    const Index chunks =
        std::max<Index>(1, ceil_div(count, std::clamp(logits / std::max<Index>(classes, 1), fewest_rows, most_rows)));
    const Index size = ceil_div(count, chunks);
    Staging staging(context_);
    const Tensor buffer = staging.empty({size, round_up(classes, 16)}).narrowed(1, 0, classes);
    for (Index first = 0; first == 0 || first < count; first += std::max<Index>(size, 1)) {
      const Index rows = std::min(size, count - first);
      const Tensor x = input_.narrowed(0, first, rows);
      CrossEntropy chunk = problem_.loss;
      chunk.input = buffer.narrowed(0, 0, rows);
      chunk.target = Tensor::dense(targets_ + first, {rows}, int64);
      chunk.reduction = Reduction::none;
      is_quantized(problem_.weight) ? frozen_linear(context_, x, problem_.weight, problem_.bias, chunk.input)
                                    : linear(context_, x, problem_.weight, problem_.bias, chunk.input);
      if (problem_.soft_cap != 0) map(context_, kernels::SoftCap<float>{problem_.soft_cap}, {chunk.input, chunk.input});
      visit(first, x, chunk);
    }
  }

 private:
  const Context& context_;
  const LinearCrossEntropy& problem_;
  Staging staging_;
  Tensor all_input_;
  Index* targets_;
  LiveRows live_;
  Tensor input_;
};

Check check_problem(const Context& context, const LinearCrossEntropy& problem, const Tensor& statistics,
                    const char* loss_name, const Tensor& loss) {
  const Check check("linear_cross_entropy");
  const Index classes = check_frozen_layer(context, check, problem.loss.input, problem.weight, problem.bias);
  check_loss(check, problem.loss, problem.loss.input.sizes.without_last(1) + Dims{classes}, statistics, loss_name,
             loss);
  if (!(problem.soft_cap >= 0)) check.fail("soft_cap must not be negative");
  return check;
}

Index* checked_targets(const Context& context, const Check& check, const LinearCrossEntropy& problem,
                       Staging& staging) {
  auto* flat = staging.take<Index>(problem.loss.target.elements());
  check_indices(context, check, "target", problem.loss.target, problem.weight.sizes[0], problem.loss.ignore_index,
                flat);
  return flat;
}

Tensor as_column(const Tensor& tensor) { return tensor.unsqueezed(tensor.rank()); }

// Overwrites a chunk's logits with the gradient that the layer's result has.
void to_gradient(const Context& context, const CrossEntropy& chunk, float soft_cap, const Tensor& statistics,
                 const Tensor& dloss) {
  if (soft_cap == 0) return cross_entropy_backward(context, chunk, statistics, dloss, chunk.input);
  Staging staging(context);
  const Tensor dcapped = staging.empty(chunk.input.sizes);
  cross_entropy_backward(context, chunk, statistics, dloss, dcapped);
  map(context, kernels::SoftCapBackward<float>{soft_cap}, {dcapped, chunk.input, chunk.input});
}

// Gathers the gradients of a layer from those of its logits, chunk by chunk.
class LayerGradients {
 public:
  LayerGradients(const Context& context, Staging& staging, const Tensor& weight, const LinearGradients& gradients)
      : context_(context),
        weight_(weight),
        all_dx_(staging.as_output_matrix(gradients.input)),
        dweight_(gradients.weight ? staging.out_in_float(*gradients.weight) : Optional()),
        dbias_(gradients.bias ? staging.out_in_float(*gradients.bias) : Optional()),
        chunk_dbias_(dbias_ ? staging.filled(dbias_->sizes, 0) : Optional()) {
    if (dbias_) fill(context, *dbias_, 0);
  }

  void skip_rows(LiveRows& live) { dx_ = all_dx_ ? live.output(*all_dx_) : Optional(); }

  void add_chunk(Index first, const Tensor& x, const Tensor& dlogits) const {
    const NumberFormat format = linear_format(context_);
    if (dx_) backward_product(context_, dlogits, {weight_, {}, dx_->narrowed(0, first, x.sizes[0])});
    if (dweight_) {
      const Optional so_far = first > 0 ? dweight_ : Optional();
      gemm(context_, {dlogits.transposed(), x, *dweight_, so_far, chunk_dbias_, nullptr, format});
    } else if (chunk_dbias_) {
      sum(context_, dlogits, *chunk_dbias_);
    }
    if (chunk_dbias_) add(context_, *dbias_, *chunk_dbias_, 1, *dbias_);
  }

 private:
  const Context& context_;
  const Tensor& weight_;
  Optional all_dx_, dx_, dweight_, dbias_, chunk_dbias_;
};

void check_gradients(const Check& check, const LinearCrossEntropy& problem, const LinearGradients& gradients) {
  check.shape("dinput", gradients.input, problem.loss.input.sizes);
  if (gradients.weight && is_quantized(problem.weight)) check.fail("a quantised weight has no gradient");
  check.shape("dweight", gradients.weight, problem.weight.sizes);
  check.shape("dbias", gradients.bias, {problem.weight.sizes[0]});
}

// What a row's loss counts for in a sum or a mean.
Tensor share_of_loss(const Context& context, Staging& staging, const CrossEntropy& problem, const Index* targets) {
  const Tensor share = staging.filled({}, 1);
  if (problem.reduction == Reduction::sum) return share;
  const Index count = problem.target.elements();
  auto* kept = staging.take<Index>(count);
  std::transform(targets, targets + count, kept, [&](Index target) {
    return target == problem.ignore_index ? -1 : problem.weight ? target : 0;
  });
  const Tensor table = problem.weight ? *problem.weight : staging.filled({1}, 1);
  const Tensor weights = staging.empty({count, 1}), total = staging.empty({});
  rows(context, kernels::GatherRows<float>{}, weights.sizes,
       {weights, Tensor::dense(kept, {count}, int64), as_column(table)});
  sum(context, weights, total);
  map(context, kernels::Div<float>{}, {share, total, share});
  return share;
}

void forward(const Context& context, const Check& check, const LinearCrossEntropy& problem, const Tensor& loss,
             const Tensor& statistics, const LinearGradients* gradients) {
  Staging outer(context);
  Index* targets = checked_targets(context, check, problem, outer);
  const Tensor total = outer.out_in_float(loss);  // a sum could overflow float16 where its mean does not
  Staging staging(context);
  const Tensor all_losses = staging.as_output_matrix(as_column(each_loss(staging, problem.loss, total)));
  const Tensor all_statistics = staging.as_output_matrix(statistics);
  const Optional share = gradients != nullptr ? share_of_loss(context, staging, problem.loss, targets) : Optional();
  LayerGradients layer(context, staging, problem.weight, gradients != nullptr ? *gradients : LinearGradients{});
  {
    Chunks chunks(context, problem, targets);
    const Tensor losses = chunks.live().output(all_losses), kept = chunks.live().output(all_statistics);
    layer.skip_rows(chunks.live());
    chunks.each([&](Index first, const Tensor& x, CrossEntropy chunk) {
      const Tensor its_statistics = kept.narrowed(0, first, x.sizes[0]);
      cross_entropy(context, chunk, losses.narrowed(0, first, x.sizes[0]).selected(1, 0), its_statistics);
      if (!share) return;
      chunk.reduction = Reduction::sum;
      to_gradient(context, chunk, problem.soft_cap, its_statistics, *share);
      layer.add_chunk(first, x, chunk.input);
    });
    chunks.live().finish();
  }
  staging.finish();
  finish_loss(context, problem.loss, statistics, total);
  outer.finish();
}

}  // namespace

void linear_cross_entropy(const Context& context, const LinearCrossEntropy& problem, const Tensor& loss,
                          const Tensor& statistics) {
  forward(context, check_problem(context, problem, statistics, "loss", loss), problem, loss, statistics, nullptr);
}

void linear_cross_entropy_with_gradients(const Context& context, const LinearCrossEntropy& problem, const Tensor& loss,
                                         const Tensor& statistics, const LinearGradients& gradients) {
  const Check check = check_problem(context, problem, statistics, "loss", loss);
  check_gradients(check, problem, gradients);
  if (problem.loss.reduction == Reduction::none) check.fail("gradients in the forward pass need a mean or a sum");
  if (has_device_memory(context)) check.fail("gradients in the forward pass are not for a GPU");
  forward(context, check, problem, loss, statistics, &gradients);
}

void linear_cross_entropy_backward(const Context& context, const LinearCrossEntropy& problem, const Tensor& statistics,
                                   const Tensor& dloss, const LinearGradients& gradients) {
  const Check check = check_problem(context, problem, statistics, "dloss", dloss);
  check_gradients(check, problem, gradients);

  Staging staging(context);
  Index* targets = checked_targets(context, check, problem, staging);
  const Tensor all_dlosses = staging.empty(problem.loss.target.sizes);
  copy(context, each_dloss(context, staging, problem.loss, statistics, dloss), all_dlosses);
  for (Index row = 0; !has_device_memory(context) && row < all_dlosses.elements(); ++row) {
    if (static_cast<const float*>(all_dlosses.data)[row] == 0) targets[row] = problem.loss.ignore_index;
  }
  const Tensor dloss_column = staging.as_matrix(as_column(all_dlosses)), all_statistics = staging.as_matrix(statistics);
  LayerGradients layer(context, staging, problem.weight, gradients);
  {
    Chunks chunks(context, problem, targets);
    LiveRows& live = chunks.live();
    const Tensor dlosses = live.input(dloss_column).selected(1, 0), kept = live.input(all_statistics);
    layer.skip_rows(live);
    chunks.each([&](Index first, const Tensor& x, const CrossEntropy& chunk) {
      const auto part = [&](const Tensor& tensor) { return tensor.narrowed(0, first, x.sizes[0]); };
      to_gradient(context, chunk, problem.soft_cap, part(kept), part(dlosses));
      layer.add_chunk(first, x, chunk.input);
    });
    live.finish();
  }
  staging.finish();
}

}  // namespace imbrex::ops
