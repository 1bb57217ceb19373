#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {

void matmul(const Context& context, const Tensor& input, const Tensor& other, const Tensor& out) {
  const Check check("matmul");
  check.least_rank("input", input, 2);
  check.least_rank("other", other, 2);
  check.shape("other", other, other.sizes.without_last(2) + Dims{input.sizes[-1], other.sizes[-1]});
  const auto batch = broadcast(input.sizes.without_last(2), other.sizes.without_last(2));
  if (!batch) {
    check.fail("other must have a batch that broadcasts with that of input's shape " + describe(input.sizes) +
               ", but has shape " + describe(other.sizes));
  }
  check.shape("out", out, *batch + Dims{input.sizes[-2], other.sizes[-1]});
  gemm(context, {input, other, out});
}

void linear(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
            const Tensor& out) {
  const Check check("linear");
  check.least_rank("input", input, 1);
  check.least_rank("weight", weight, 2);
  const Index features = weight.sizes[0];
  check.shape("weight", weight, {features, input.sizes[-1]});
  check.shape("bias", bias, {features});
  check.shape("out", out, input.sizes.without_last(1) + Dims{features});

  Staging staging(context);
  const int last = input.rank() - 1;
  gemm(context, {staging.merged_input(input, 0, last), weight.transposed(), staging.merged_output(out, 0, last), bias});
  staging.finish();
}

void linear_backward(const Context& context, const Tensor& dout, const Optional& input, const Optional& weight,
                     const Optional& dinput, const Optional& dweight, const Optional& dbias) {
  const Check check("linear backward");
  check.least_rank("dout", dout, 1);
  if (dinput && !weight) check.fail("weight is needed for dinput");
  if (dweight && !input) check.fail("input is needed for dweight");
  if (const Optional& known = weight ? weight : input) {
    check.least_rank(weight ? "weight" : "input", *known, 1);
    const Dims input_sizes = dout.sizes.without_last(1) + known->sizes.last(1),
               weight_sizes{dout.sizes[-1], known->sizes[-1]};
    check.shape("input", input, input_sizes);
    check.shape("dinput", dinput, input_sizes);
    check.shape("weight", weight, weight_sizes);
    check.shape("dweight", dweight, weight_sizes);
  }
  check.shape("dbias", dbias, dout.sizes.last(1));

  Staging staging(context);
  const int last = dout.rank() - 1;
  const Tensor dy = staging.merged_input(dout, 0, last);
  if (dinput) gemm(context, {dy, *weight, staging.merged_output(*dinput, 0, last)});
  if (dweight) {
    gemm(context, {dy.transposed(), staging.merged_input(*input, 0, last), *dweight, {}, dbias});
  } else if (dbias) {
    sum(context, dy, *dbias);
  }
  staging.finish();
}

}  // namespace imbrex::ops
