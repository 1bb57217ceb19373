// An output layer and its loss, a chunk of rows at a time. The backward pass computes the logits again.
#include <algorithm>

#include "ops/check.h"
#include "ops/cross_entropy.h"
#include "ops/indices.h"
#include "ops/launch.h"
#include "ops/live_rows.h"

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
    // The weight is read for every chunk, which takes some hundred rows to amortise.
    constexpr Index logits = 32 << 20, fewest_rows = 128, most_rows = 768;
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
      linear(context_, x, problem_.weight, problem_.bias, chunk.input);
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

Check check_problem(const LinearCrossEntropy& problem, const Tensor& statistics, const char* loss_name,
                    const Tensor& loss) {
  const Check check("linear_cross_entropy");
  const Index classes = check.layer(problem.loss.input, problem.weight, problem.bias);
  check_loss(check, problem.loss, problem.loss.input.sizes.without_last(1) + Dims{classes}, statistics, loss_name,
             loss);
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

}  // namespace

void linear_cross_entropy(const Context& context, const LinearCrossEntropy& problem, const Tensor& loss,
                          const Tensor& statistics) {
  const Check check = check_problem(problem, statistics, "loss", loss);
  Staging outer(context);
  Index* targets = checked_targets(context, check, problem, outer);
  const Tensor total = outer.out_in_float(loss);  // a sum could overflow float16 where its mean does not
  Staging staging(context);
  const Tensor all_losses = staging.as_output_matrix(as_column(each_loss(staging, problem.loss, total)));
  const Tensor all_statistics = staging.as_output_matrix(statistics);
  {
    Chunks chunks(context, problem, targets);
    const Tensor losses = chunks.live().output(all_losses), kept = chunks.live().output(all_statistics);
    chunks.each([&](Index first, const Tensor& x, const CrossEntropy& chunk) {
      cross_entropy(context, chunk, losses.narrowed(0, first, x.sizes[0]).selected(1, 0),
                    kept.narrowed(0, first, x.sizes[0]));
    });
    chunks.live().finish();
  }
  staging.finish();
  finish_loss(context, problem.loss, statistics, total);
  outer.finish();
}

void linear_cross_entropy_backward(const Context& context, const LinearCrossEntropy& problem, const Tensor& statistics,
                                   const Tensor& dloss, const LinearGradients& gradients) {
  const Check check = check_problem(problem, statistics, "dloss", dloss);
  check.shape("dinput", gradients.input, problem.loss.input.sizes);
  check.shape("dweight", gradients.weight, problem.weight.sizes);
  check.shape("dbias", gradients.bias, {problem.weight.sizes[0]});

  Staging staging(context);
  Index* targets = checked_targets(context, check, problem, staging);
  const Tensor all_dlosses = staging.empty(problem.loss.target.sizes);
  copy(context, each_dloss(context, staging, problem.loss, statistics, dloss), all_dlosses);
  const Tensor dloss_column = staging.as_matrix(as_column(all_dlosses)), all_statistics = staging.as_matrix(statistics);
  const Optional all_dx = staging.as_output_matrix(gradients.input);
  const Optional dweight = gradients.weight ? staging.out_in_float(*gradients.weight) : Optional();
  const Optional dbias = gradients.bias ? staging.out_in_float(*gradients.bias) : Optional();
  const Optional chunk_dbias = dbias ? staging.filled(dbias->sizes, 0) : Optional();
  if (dbias) fill(context, *dbias, 0);
  {
    Chunks chunks(context, problem, targets);
    LiveRows& live = chunks.live();
    const Tensor dlosses = live.input(dloss_column).selected(1, 0), kept = live.input(all_statistics);
    const Optional dx = all_dx ? live.output(*all_dx) : Optional();
    chunks.each([&](Index first, const Tensor& x, const CrossEntropy& chunk) {
      const auto part = [&](const Tensor& tensor) { return tensor.narrowed(0, first, x.sizes[0]); };
      const Tensor& dlogits = chunk.input;
      cross_entropy_backward(context, chunk, part(kept), part(dlosses), dlogits);
      if (dx) gemm(context, {dlogits, problem.weight, part(*dx)});
      if (dweight) {
        gemm(context, {dlogits.transposed(), x, *dweight, first > 0 ? dweight : Optional(), chunk_dbias});
      } else if (chunk_dbias) {
        sum(context, dlogits, *chunk_dbias);
      }
      if (chunk_dbias) add(context, *dbias, *chunk_dbias, 1, *dbias);
    });
    live.finish();
  }
  staging.finish();
}

}  // namespace imbrex::ops
