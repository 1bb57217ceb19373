// Operands have roles. A ColumnSum adds over all the rows, in an order that never changes.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

struct LayerNorm : Rows<In<float>, PerColumn<float>, PerColumn<float>, Out<float>, PerRowOut<float>, PerRowOut<float>> {
  float epsilon = 1e-5F;

  IMBREX_KERNEL void operator()(auto x, auto gain, auto bias, auto y, float& mean, float& rstd) const {
    mean = row_mean(x);
    const auto centred = x - mean;
    rstd = rsqrt(row_mean(centred * centred) + epsilon);
    store(y = centred * rstd * gain + bias);
  }
};

struct LayerNormBackward : Rows<In<float>, In<float>, PerColumn<float>, PerRow<float>, PerRow<float>,  //
                                Out<float>, ColumnSum<float>, ColumnSum<float>> {
  IMBREX_KERNEL void operator()(auto dy, auto x, auto gain, float mean, float rstd, auto dx, auto dgain,
                                auto dbias) const {
    const auto unit = (x - mean) * rstd;
    const auto dunit = dy * gain;
    const auto [shift, tilt] = row_means(dunit, dunit * unit);
    store(dx = (dunit - shift - unit * tilt) * rstd, dgain += dy * unit, dbias += dy);
  }
};
