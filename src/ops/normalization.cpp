#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

// Presents a norm's tensors with the normalised axes as one.
class NormRows {
 public:
  NormRows(const Context& context, const Dims& sizes, int axes)
      : staging_(context), axes_(axes), sizes_(sizes.without_last(axes) + Dims{sizes.last(axes).product()}) {}

  const Dims& sizes() const { return sizes_; }
  Tensor input(const Tensor& tensor) { return staging_.merged_input(tensor, tensor.rank() - axes_, tensor.rank()); }
  Tensor input_or(const Optional& tensor, float value) {
    return tensor ? input(*tensor) : staging_.filled(sizes_.last(1), value);
  }

  Optional output(const Optional& tensor) {
    if (!tensor) return {};
    return staging_.merged_output(*tensor, tensor->rank() - axes_, tensor->rank());
  }

  void finish() { staging_.finish(); }

 private:
  Staging staging_;
  int axes_;
  Dims sizes_;
};

Tensor with_axis_last(const Tensor& tensor, int axis) {
  return tensor.rank() == 0 ? tensor.unsqueezed(0) : tensor.moved(axis, tensor.rank() - 1);
}

}  // namespace

void layer_norm(const Context& context, const Tensor& input, const Dims& normalized_shape, const Optional& weight,
                const Optional& bias, float epsilon, const Tensor& out, const Tensor& mean, const Tensor& rstd) {
  const Check check("layer_norm");
  const int axes = normalized_shape.rank();
  check.type("input", input);
  if (axes == 0 || axes > input.rank() || !(input.sizes.last(axes) == normalized_shape)) {
    check.fail("normalized_shape must be the last sizes of input's shape " + describe(input.sizes) + ", but is " +
               describe(normalized_shape));
  }
  check.shape("weight", weight, normalized_shape);
  check.shape("bias", bias, normalized_shape);
  check.shape("out", out, input.sizes);
  check.shape("mean", mean, input.sizes.without_last(axes));
  check.shape("rstd", rstd, mean.sizes);

  NormRows as(context, input.sizes, axes);
  rows(context, kernels::LayerNorm<float>{epsilon}, as.sizes(),
       {as.input(input), as.input_or(weight, 1), as.input_or(bias, 0), as.output(out), mean, rstd});
  as.finish();
}

void layer_norm_backward(const Context& context, const Tensor& dout, const Tensor& input, const Optional& weight,
                         const Tensor& mean, const Tensor& rstd, const Optional& dinput, const Optional& dweight,
                         const Optional& dbias) {
  const Check check("layer_norm backward");
  check.least_rank("input", input, mean.rank() + 1);
  const int axes = input.rank() - mean.rank();
  check.shape("dout", dout, input.sizes);
  check.shape("dinput", dinput, input.sizes);
  check.shape("mean", mean, input.sizes.without_last(axes));
  check.shape("rstd", rstd, mean.sizes);
  check.shape("weight", weight, input.sizes.last(axes));
  check.shape("dweight", dweight, input.sizes.last(axes));
  check.shape("dbias", dbias, input.sizes.last(axes));

  NormRows as(context, input.sizes, axes);
  rows(context, kernels::LayerNormBackward<float>{}, as.sizes(),
       {as.input(dout), as.input(input), as.input_or(weight, 1), mean, rstd, as.output(dinput), as.output(dweight),
        as.output(dbias)});
  as.finish();
}

void softmax(const Context& context, const Tensor& input, int axis, const Tensor& out) {
  const Check check("softmax");
  check.type("input", input);
  check.shape("out", out, input.sizes);
  axis = check.axis(input, axis);
  const Tensor x = with_axis_last(input, axis);
  rows(context, kernels::Softmax<float>{}, x.sizes, {x, std::nullopt, with_axis_last(out, axis)});
}

void softmax_backward(const Context& context, const Tensor& dout, const Tensor& out, int axis, const Tensor& dinput) {
  const Check check("softmax backward");
  check.type("out", out);
  check.shape("dout", dout, out.sizes);
  check.shape("dinput", dinput, out.sizes);
  axis = check.axis(out, axis);
  const Tensor y = with_axis_last(out, axis);
  rows(context, kernels::SoftmaxBackward<float>{}, y.sizes,
       {with_axis_last(dout, axis), y, with_axis_last(dinput, axis)});
}

}  // namespace imbrex::ops
