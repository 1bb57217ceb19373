#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

Tensor with_axis_last(const Tensor& tensor, int axis) {
  return tensor.rank() == 0 ? tensor.unsqueezed(0) : tensor.moved(axis, tensor.rank() - 1);
}

}  // namespace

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
