#include "ops/cross_entropy.h"

#include "ops/indices.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

// What the forward pass keeps of each row.
enum Statistic : std::uint8_t { weight, top, log_sum, statistic_count };

Tensor statistic(const Tensor& statistics, Statistic which) {
  return statistics.selected(statistics.rank() - 1, which);
}

Tensor with_classes_last(const Tensor& tensor) { return tensor.moved(tensor.rank() == 1 ? 0 : 1, tensor.rank() - 1); }

Tensor checked_logits(const Context& context, const Check& check, const CrossEntropy& problem, const Tensor& statistics,
                      const char* loss_name, const Tensor& loss) {
  check.least_rank("input", problem.input, 1);
  const Tensor logits = with_classes_last(problem.input);
  check_loss(check, problem, logits.sizes, statistics, loss_name, loss);
  check_indices(context, check, "target", problem.target, logits.sizes[-1], problem.ignore_index);
  return logits;
}

Tensor class_weights(Staging& staging, const CrossEntropy& problem, const Tensor& logits) {
  return problem.weight ? *problem.weight : staging.filled(logits.sizes.last(1), 1, logits.dtype);
}

void divide_by_total_weight(const Context& context, const Tensor& dividend, const Tensor& statistics,
                            const Tensor& quotient) {
  Staging staging(context);
  const Tensor total = staging.empty({});
  sum(context, statistic(statistics, weight), total);
  map(context, kernels::Div<float>{}, {dividend, total, quotient});
}

}  // namespace

void check_loss(const Check& check, const CrossEntropy& problem, const Dims& logits, const Tensor& statistics,
                const char* loss_name, const Tensor& loss) {
  const Dims each = logits.without_last(1);
  check.shape("target", problem.target, each, int64);
  check.shape("weight", problem.weight, logits.last(1));
  check.probability("label_smoothing", problem.label_smoothing);
  check.shape("statistics", statistics, each + Dims{statistic_count});
  check.shape(loss_name, loss, problem.reduction == Reduction::none ? each : Dims{});
}

Tensor each_loss(Staging& staging, const CrossEntropy& problem, const Tensor& loss) {
  return problem.reduction == Reduction::none ? loss : staging.stand_in(loss, problem.target.sizes);
}

void finish_loss(const Context& context, const CrossEntropy& problem, const Tensor& statistics, const Tensor& loss) {
  if (problem.reduction == Reduction::mean) divide_by_total_weight(context, loss, statistics, loss);
}

Tensor each_dloss(const Context& context, Staging& staging, const CrossEntropy& problem, const Tensor& statistics,
                  const Tensor& dloss) {
  if (problem.reduction != Reduction::mean) return dloss;
  const Tensor share = staging.empty({});
  divide_by_total_weight(context, dloss, statistics, share);
  return share;
}

void cross_entropy(const Context& context, const CrossEntropy& problem, const Tensor& loss, const Tensor& statistics) {
  const Tensor logits = checked_logits(context, Check("cross_entropy"), problem, statistics, "loss", loss);
  Staging staging(context);
  const Tensor total = staging.out_in_float(loss);  // a sum could overflow float16 where its mean does not
  Staging each(context);
  rows(context, kernels::CrossEntropy<float>{{problem.ignore_index, problem.label_smoothing}}, logits.sizes,
       {logits, problem.target, class_weights(each, problem, logits), each_loss(each, problem, total),
        statistic(statistics, weight), statistic(statistics, top), statistic(statistics, log_sum)});
  each.finish();
  finish_loss(context, problem, statistics, total);
  staging.finish();
}

void cross_entropy_backward(const Context& context, const CrossEntropy& problem, const Tensor& statistics,
                            const Tensor& dloss, const Tensor& dinput) {
  const Check check("cross_entropy backward");
  const Tensor logits = checked_logits(context, check, problem, statistics, "dloss", dloss);
  check.shape("dinput", dinput, problem.input.sizes);
  Staging staging(context);
  rows(context, kernels::CrossEntropyBackward<float>{{problem.ignore_index, problem.label_smoothing}}, logits.sizes,
       {each_dloss(context, staging, problem, statistics, dloss), logits, problem.target,
        class_weights(staging, problem, logits), statistic(statistics, top), statistic(statistics, log_sum),
        with_classes_last(dinput)});
}

}  // namespace imbrex::ops
