// Bias, squared ReLU and RMS norm in one pass over memory each way.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

struct SquaredReluNorm : Rows<In<float>, PerColumn<float>, PerColumn<float>, Out<float>, PerRowOut<float>> {
  float epsilon = 1e-6F;

  IMBREX_KERNEL void operator()(auto x, auto bias, auto gain, auto y, float& rstd) const {
    const auto positive = max(0.F, x + bias);
    const auto square = positive * positive;
    rstd = rsqrt(row_mean(square * square) + epsilon);
    store(y = square * rstd * gain);
  }
};

struct SquaredReluNormBackward : Rows<In<float>, In<float>, PerColumn<float>, PerColumn<float>, PerRow<float>,  //
                                      Out<float>, ColumnSum<float>, ColumnSum<float>> {
  IMBREX_KERNEL void operator()(auto dy, auto x, auto bias, auto gain, float rstd, auto dx, auto dbias,
                                auto dgain) const {
    const auto positive = max(0.F, x + bias);
    const auto unit = positive * positive * rstd;
    const auto dunit = dy * gain;
    const auto gradient = (dunit - unit * row_mean(dunit * unit)) * (2.F * rstd) * positive;
    store(dx = gradient, dbias += gradient, dgain += dy * unit);
  }
};
