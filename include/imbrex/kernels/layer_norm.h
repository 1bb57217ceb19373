#pragma once

#include "imbrex/kernels/vocabulary.h"

namespace imbrex::kernels {

template <class T>
struct LayerNorm {
  using Operands = List<In<T>, PerColumn<T>, PerColumn<T>, Out<T>, PerRowOut<float>, PerRowOut<float>>;
  float epsilon;

  template <class Row, class Gain, class Result>
  IMBREX_KERNEL void operator()(Row x, Gain gain, Gain bias, Result y, float& mean_out, float& rstd_out) const {
    // The second pass also measures the rounding error of the first, which matters far from zero.
    const float guess = row_mean(x);
    const auto centred = x - guess;
    const auto [error, square] = row_means(centred, centred * centred);
    const float mean = guess + error, rstd = 1.F / sqrt(max(0.F, square - error * error) + epsilon);
    store(y = fma((x - mean) * rstd, gain, bias));
    mean_out = mean;
    rstd_out = rstd;
  }
};

template <class T>
struct LayerNormBackward {
  using Operands = List<In<T>, In<T>, PerColumn<T>, PerRow<float>, PerRow<float>, Out<T>, ColumnSum<T>, ColumnSum<T>>;

  template <class Row, class Gain, class Result, class Sum>
  IMBREX_KERNEL void operator()(Row dy, Row x, Gain gain, float mean, float rstd, Result dx, Sum dgain,
                                Sum dbias) const {
    const auto unit = (x - mean) * rstd;
    const auto dunit = dy * gain;
    const auto [shift, tilt] = row_means(dunit, dunit * unit);
    store(dx = (dunit - shift - unit * tilt) * rstd, dgain += dy * unit, dbias += dy);
  }
};

}  // namespace imbrex::kernels
