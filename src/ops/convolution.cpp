#include <algorithm>

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

void check_convolution(const Check& check, const Tensor& input, const Tensor& weight, Index padding,
                       const Tensor& out) {
  check.least_rank("input", input, 3);
  check.least_rank("weight", weight, 2);
  check.least_rank("out", out, 3);
  check.shape("input", input, input.sizes.last(3));
  check.shape("weight", weight, {std::max<Index>(weight.sizes[0], 1), input.sizes[2]});
  check.shape("out", out, {input.sizes[0], out.sizes[1], input.sizes[2]});
  if (padding < 0) check.fail("padding must not be negative, but is " + std::to_string(padding));
}

// `length` positions: `padding` of zeros, then as much of the input as fits, then zeros.
Tensor padded(const Context& context, Staging& staging, const Tensor& input, Index padding, Index length) {
  const Tensor all = staging.empty({input.sizes[0], length, input.sizes[2]}, input.dtype);
  const Index first = std::min(padding, length), count = std::min(input.sizes[1], length - first);
  fill(context, all.narrowed(1, 0, first), 0);
  copy(context, input.narrowed(1, 0, count), all.narrowed(1, first, count));
  fill(context, all.narrowed(1, first + count, length - first - count), 0);
  return all;
}

}  // namespace

void depthwise_conv(const Context& context, const Tensor& input, const Tensor& weight, const Optional& bias,
                    Index padding, const Tensor& out) {
  const Check check("depthwise_conv");
  check_convolution(check, input, weight, padding, out);
  check.shape("bias", bias, {input.sizes[2]});

  Staging staging(context);
  const Index taps = weight.sizes[0], length = out.sizes[1];
  const Tensor x = padded(context, staging, input, padding, length + taps - 1), w = staging.dense_copy(weight);
  const Tensor zeros = staging.filled({input.sizes[2]}, 0), y = taps > 4 ? staging.out_in_float(out) : out;
  const auto x_of = [&](Index tap) { return tap < taps ? x.narrowed(1, tap, length) : zeros; };
  const auto w_of = [&](Index tap) { return tap < taps ? w.selected(0, tap) : zeros; };
  for (Index tap = 0; tap < taps; tap += 4) {
    map(context, kernels::FourTaps<float>{},
        {x_of(tap), w_of(tap), x_of(tap + 1), w_of(tap + 1), x_of(tap + 2), w_of(tap + 2), x_of(tap + 3), w_of(tap + 3),
         tap > 0 ? y : bias.value_or(zeros), y});
  }
  staging.finish();
}

void depthwise_conv_backward(const Context& context, const Tensor& dout, const Tensor& input, Index padding,
                             const Tensor& dweight) {
  check_convolution(Check("depthwise_conv backward"), input, dweight, padding, dout);
  Staging staging(context);
  const Index taps = dweight.sizes[0], length = dout.sizes[1];
  const Tensor x = padded(context, staging, input, padding, length + taps - 1);
  const Tensor dy = has_dense_rows(dout) ? dout : staging.dense_copy(dout, dout.dtype);
  const Tensor sums = staging.stand_in(dweight, dweight.sizes);
  for (Index tap = 0; tap < taps; ++tap)
    rows(context, kernels::SumColumnProducts<float>{}, dy.sizes,
         {dy, x.narrowed(1, tap, length), sums.selected(0, tap)});
  staging.finish();
}

}  // namespace imbrex::ops
