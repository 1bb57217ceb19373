#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

// Presents a norm's tensors with the normalised axes as one.
class NormRows {
 public:
  NormRows(const Context& context, const Norm& norm)
      : staging_(context),
        axes_(norm.shape.rank()),
        sizes_(norm.input.sizes.without_last(axes_) + Dims{norm.shape.product()}),
        type_(norm.input.dtype) {}

  const Dims& sizes() const { return sizes_; }
  Tensor input(const Tensor& tensor) { return staging_.merged_input(tensor, tensor.rank() - axes_, tensor.rank()); }
  Tensor input_or(const Optional& tensor, float value) {
    return tensor ? input(*tensor) : staging_.filled(sizes_.last(1), value, type_);
  }

  // Without packing no row was skipped, and all read one zero. Two floats of zero make an int64 of zero.
  Tensor skipped_rows(const Check& check, const Dropout& dropout) {
    if (!dropout.skipped_rows) return Tensor::dense(staging_.filled({2}, 0).data, {}, int64);
    check.shape("skipped_rows", *dropout.skipped_rows, sizes_.without_last(1), int64);
    return *dropout.skipped_rows;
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
  DType type_;
};

Check check_norm(const Norm& norm) {
  const Check check(norm.centred ? "layer_norm" : "rms_norm");
  const int axes = norm.shape.rank();
  check.type("input", norm.input);
  if (axes == 0 || axes > norm.input.rank() || !(norm.input.sizes.last(axes) == norm.shape)) {
    check.fail("normalized_shape must be the last sizes of input's shape " + describe(norm.input.sizes) + ", but is " +
               describe(norm.shape));
  }
  check.shape("weight", norm.weight, norm.shape);
  check.shape("bias", norm.bias, norm.shape);
  check.shape("mean", norm.mean, norm.input.sizes.without_last(axes));
  check.shape("rstd", norm.rstd, norm.mean.sizes);
  return check;
}

template <class Use>
void with_centring(const Norm& norm, Use use) {
  norm.centred ? use(std::true_type{}) : use(std::false_type{});
}

}  // namespace

void norm(const Context& context, const Norm& norm, const Tensor& out) {
  check_norm(norm).shape("out", out, norm.input.sizes);
  NormRows as(context, norm);
  with_centring(norm, [&](auto centred) {
    rows(context, kernels::Norm<float, centred>{norm.epsilon}, as.sizes(),
         {as.input(norm.input), as.input_or(norm.weight, 1), as.input_or(norm.bias, 0), as.output(out), norm.mean,
          norm.rstd});
  });
  as.finish();
}

void add_norm(const Context& context, const Norm& norm, const Dropout& dropout, const Tensor& residual,
              const Optional& total, const Tensor& out) {
  const Check check = check_norm(norm);
  check.shape("residual", residual, norm.input.sizes);
  check.shape("total", total, norm.input.sizes);
  check.shape("out", out, norm.input.sizes);
  const std::uint64_t* seed = check.seed("p", dropout);
  const kernels::DropoutFactor factor(dropout.probability);
  NormRows as(context, norm);
  with_centring(norm, [&](auto centred) {
    rows(context, kernels::AddNorm<float, centred>{{norm.epsilon}, factor}, as.sizes(),
         {as.input(norm.input),
          as.input(residual),
          positions(as.sizes()),
          as.skipped_rows(check, dropout),
          {},
          as.output(total),
          as.input_or(norm.weight, 1),
          as.input_or(norm.bias, 0),
          as.output(out),
          norm.mean,
          norm.rstd},
         seed);
  });
  as.finish();
}

void norm_backward(const Context& context, const Norm& norm, const Dropout& dropout, const Tensor& dout,
                   const Optional& dskip, const NormGradients& gradients) {
  const Check check = check_norm(norm);
  check.shape("dout", dout, norm.input.sizes);
  check.shape("dskip", dskip, norm.input.sizes);
  check.shape("dinput", gradients.input, norm.input.sizes);
  check.shape("ddropped", gradients.dropped, norm.input.sizes);
  check.shape("dweight", gradients.weight, norm.shape);
  check.shape("dbias", gradients.bias, norm.shape);
  const std::uint64_t* seed = check.seed("p", dropout);
  const kernels::DropoutFactor factor(dropout.probability);
  if (gradients.dropped && !factor.drops()) check.fail("ddropped needs dropout");
  NormRows as(context, norm);
  with_centring(norm, [&](auto centred) {
    rows(
        context, kernels::NormBackward<float, centred>{factor}, as.sizes(),
        {as.input(dout), as.input(norm.input), as.input_or(dskip, 0), positions(as.sizes()),
         as.skipped_rows(check, dropout), as.input_or(norm.weight, 1), norm.mean, norm.rstd, as.output(gradients.input),
         as.output(gradients.dropped), as.output(gradients.weight), as.output(gradients.bias)},
        seed);
  });
  as.finish();
}

}  // namespace imbrex::ops
