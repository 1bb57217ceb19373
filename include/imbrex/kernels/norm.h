// Layer norm and RMS norm, which is the same without centring.
#pragma once

#include "imbrex/kernels/dropout.h"

namespace imbrex::kernels {

template <class T, bool Centred>
struct Norm {
  using Operands = List<In<T>, PerColumn<T>, PerColumn<T>, Out<T>, PerRowOut<float>, PerRowOut<float>>;
  float epsilon;

  template <class Row, class Weight, class Result>
  IMBREX_KERNEL void operator()(Row x, Weight weight, Weight bias, Result y, float& mean_out, float& rstd_out) const {
    const auto [mean, variance] = moments(x);
    const float rstd = 1.F / sqrt(variance + epsilon);
    store(y = fma((x - mean) * rstd, weight, bias));
    mean_out = mean;
    rstd_out = rstd;
  }

  template <class Row>
  IMBREX_KERNEL static Pair<float> moments(Row x) {
    if constexpr (Centred) {
      // The second pass also measures the rounding error of the first, which matters far from zero.
      const float guess = row_mean(x);
      const auto centred = x - guess;
      const auto [error, square] = row_means(centred, centred * centred);
      return {guess + error, max(0.F, square - error * error)};
    } else {
      return {0.F, row_mean(x * x)};
    }
  }
};

// total = dropout(x) + residual, and y = norm(total)
template <class T, bool Centred>
struct AddNorm {
  using Operands = List<In<T>, In<T>, Position, PerRow<Index>, Scratch, Out<T>,  //
                        PerColumn<T>, PerColumn<T>, Out<T>, PerRowOut<float>, PerRowOut<float>>;
  Norm<T, Centred> norm;
  DropoutFactor dropout;

  IMBREX_KERNEL void reseed(std::uint64_t seed) { dropout.reseed(seed); }

  template <class Row, class Positions, class Spare, class Result, class Weight>
  IMBREX_KERNEL void operator()(Row x, Row residual, Positions positions, Index skipped, Spare spare, Result total,
                                Weight weight, Weight bias, Result y, float& mean, float& rstd) const {
    const auto finish = [&](auto sum) {
      store(total = sum);
      norm(sum, weight, bias, y, mean, rstd);
    };
    if (!dropout.drops()) return finish(keep(spare, x + residual));
    finish(keep(spare, x * dropout.of_packed_row(positions, skipped) + residual));
  }
};

// Differentiates both kernels above. `dskip` is the gradient that reaches x other than through the norm, and
// `ddropped` is dx after dropout.
template <class T, bool Centred>
struct NormBackward {
  using Operands = List<In<T>, In<T>, In<T>, Position, PerRow<Index>, PerColumn<T>, PerRow<float>, PerRow<float>,  //
                        Out<T>, Out<T>, ColumnSum<T>, ColumnSum<T>>;
  DropoutFactor dropout;

  IMBREX_KERNEL void reseed(std::uint64_t seed) { dropout.reseed(seed); }

  template <class Row, class Positions, class Weight, class Result, class Sum>
  IMBREX_KERNEL void operator()(Row dy, Row x, Row dskip, Positions positions, Index skipped, Weight weight, float mean,
                                float rstd, Result dx, Result ddropped, Sum dweight, Sum dbias) const {
    const auto x_hat = (x - mean) * rstd;
    const auto dx_hat = dy * weight;
    const auto [c2, c1] = Centred ? row_means(dx_hat, dx_hat * x_hat) : Pair<float>{0.F, row_mean(dx_hat * x_hat)};
    const auto gradient = fma(dx_hat - c2 - x_hat * c1, rstd, dskip);
    if (dropout.drops()) {
      const auto factor = dropout.of_packed_row(positions, skipped);
      store(dx = gradient, ddropped = gradient * factor, dweight += dy * x_hat, dbias += dy);
    } else {
      store(dx = gradient, dweight += dy * x_hat, dbias += dy);
    }
  }
};

}  // namespace imbrex::kernels
