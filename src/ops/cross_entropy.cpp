#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

Tensor with_classes_last(const Tensor& tensor) { return tensor.moved(tensor.rank() == 1 ? 0 : 1, tensor.rank() - 1); }

// What the forward pass keeps of each row.
struct Statistics {
  Tensor weight, top, log_sum;

  explicit Statistics(const Tensor& all) : weight(part(all, 0)), top(part(all, 1)), log_sum(part(all, 2)) {}

  static Tensor part(const Tensor& all, Index number) {
    return {all.narrowed(all.rank() - 1, number, 1).data, float32, all.sizes.without_last(1),
            all.strides.without_last(1)};
  }
};

// Returns the logits, with the classes last.
Tensor check_problem(const Check& check, const CrossEntropy& problem, const Tensor& statistics, const char* loss_name,
                     const Tensor& loss) {
  check.least_rank("input", problem.input, 1);
  const Tensor logits = with_classes_last(problem.input);
  const Dims each = logits.sizes.without_last(1);
  check.shape("target", problem.target, each, int64);
  check.shape("weight", problem.weight, logits.sizes.last(1));
  check.probability("label_smoothing", problem.label_smoothing);
  check.shape("statistics", statistics, each + Dims{3});
  check.shape(loss_name, loss, problem.reduction == Reduction::none ? each : Dims{});
  check.indices("target", problem.target, logits.sizes[-1], problem.ignore_index);
  return logits;
}

Tensor class_weights(Staging& staging, const CrossEntropy& problem, const Tensor& logits) {
  return problem.weight ? *problem.weight : staging.filled(logits.sizes.last(1), 1);
}

// quotient = dividend / the sum of the rows' weights
void divide_by_total_weight(const Context& context, const Tensor& dividend, const Statistics& statistics,
                            const Tensor& quotient) {
  Staging staging(context);
  const Tensor total = staging.empty({});
  sum(context, statistics.weight, total);
  map(context, kernels::Div<float>{}, {dividend, total, quotient});
}

}  // namespace

void cross_entropy(const Context& context, const CrossEntropy& problem, const Tensor& loss, const Tensor& statistics) {
  const Tensor logits = check_problem(Check("cross_entropy"), problem, statistics, "loss", loss);
  const Statistics kept(statistics);
  Staging staging(context);
  const Tensor losses = problem.reduction == Reduction::none ? loss : staging.stand_in(loss, problem.target.sizes);
  rows(context, kernels::CrossEntropy<float>{{problem.ignore_index, problem.label_smoothing}}, logits.sizes,
       {logits, problem.target, class_weights(staging, problem, logits), losses, kept.weight, kept.top, kept.log_sum});
  staging.finish();
  if (problem.reduction == Reduction::mean) divide_by_total_weight(context, loss, kept, loss);
}

void cross_entropy_backward(const Context& context, const CrossEntropy& problem, const Tensor& statistics,
                            const Tensor& dloss, const Tensor& dinput) {
  const Check check("cross_entropy backward");
  const Tensor logits = check_problem(check, problem, statistics, "dloss", dloss);
  check.shape("dinput", dinput, problem.input.sizes);
  const Statistics kept(statistics);
  Staging staging(context);
  const Tensor each_dloss = problem.reduction == Reduction::mean ? staging.empty({}) : dloss;
  if (problem.reduction == Reduction::mean) divide_by_total_weight(context, dloss, kept, each_dloss);
  rows(context, kernels::CrossEntropyBackward<float>{{problem.ignore_index, problem.label_smoothing}}, logits.sizes,
       {each_dloss, logits, problem.target, class_weights(staging, problem, logits), kept.top, kept.log_sum,
        with_classes_last(dinput)});
}

}  // namespace imbrex::ops
