#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

// The problem, with every tensor as dense floats.
class DenseProblem {
 public:
  DenseProblem(const Context& context, const DeltaRule& problem) : staging_(context) {
    if (!target_of(context).traits.has_cpu_kernels) check_.fail("it runs only on a CPU's own target");
    check_.least_rank("key", problem.key, 4);
    check_.least_rank("residual", problem.residual, 4);
    const Dims& sizes = problem.key.sizes;
    work.batch = sizes[0];
    work.length = sizes[1];
    work.heads = sizes[2];
    work.key_size = sizes[3];
    work.value_size = problem.residual.sizes[3];
    const Dims tokens{work.batch, work.length, work.heads};
    keys = tokens + Dims{work.key_size};
    values = tokens + Dims{work.value_size};
    states = {work.batch, work.heads, work.key_size, work.value_size};
    if (keys.product() * work.value_size == 0) check_.fail("no axis may be empty");
    work.query = input("query", problem.query, keys);
    work.key = input("key", problem.key, keys);
    work.decay = input("decay", problem.decay, tokens);
    work.beta = input("beta", problem.beta, tokens);
    work.initial_state = input("initial_state", problem.initial_state, states);
  }

  float* input(const char* name, const Optional& tensor, const Dims& sizes) {
    check_.shape(name, tensor, sizes);
    if (!tensor) return nullptr;
    return static_cast<float*>((is_dense(*tensor) ? *tensor : staging_.dense_copy(*tensor)).data);
  }

  float* output(const char* name, const Tensor& tensor, const Dims& sizes) {
    check_.shape(name, tensor, sizes);
    return static_cast<float*>((is_dense(tensor) ? tensor : staging_.stand_in(tensor, sizes)).data);
  }

  void finish() { staging_.finish(); }

  tile::DeltaRuleWork work;
  Dims keys, values, states;

 private:
  static bool is_dense(const Tensor& tensor) { return tensor.dtype == float32 && is_contiguous(tensor); }

  Check check_{"delta_rule"};
  Staging staging_;
};

}  // namespace

void delta_rule(const Context& context, const DeltaRule& problem, const Tensor& value, const Tensor& out,
                const Tensor& final_state) {
  DenseProblem dense(context, problem);
  dense.work.value = dense.input("value", value, dense.values);
  dense.work.residual = dense.output("residual", problem.residual, dense.values);
  dense.work.out = dense.output("out", out, dense.values);
  dense.work.final_state = dense.output("final_state", final_state, dense.states);
  target_of(context).delta_rule(context, dense.work);
  dense.finish();
}

void delta_rule_backward(const Context& context, const DeltaRule& problem, const Tensor& dout,
                         const Optional& dfinal_state, const DeltaRuleGradients& gradients) {
  DenseProblem dense(context, problem);
  dense.work.residual = dense.input("residual", problem.residual, dense.values);
  dense.work.dout = dense.input("dout", dout, dense.values);
  dense.work.dfinal_state = dense.input("dfinal_state", dfinal_state, dense.states);
  dense.work.dquery = dense.output("dquery", gradients.query, dense.keys);
  dense.work.dkey = dense.output("dkey", gradients.key, dense.keys);
  dense.work.ddelta = dense.output("ddelta", gradients.delta, dense.values);
  dense.work.dinitial_state = dense.output("dinitial_state", gradients.initial_state, dense.states);
  target_of(context).delta_rule_backward(context, dense.work);
  dense.finish();
}

}  // namespace imbrex::ops
