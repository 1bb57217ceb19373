// Scales one operand of a weight's product by factors that the other operand's values have no part in.
#pragma once

#include "imbrex/tile/cpu/gemm/sampled_balance.h"

namespace imbrex::tile::cpu {

class FixedScaling {
 public:
  FixedScaling(Temporaries& temporaries, NumberFormat format, Index size_k)
      : format_(format),
        size_k_(size_k),
        stride_(Int8Factors::stride(size_k)),
        factors_(temporaries.take<float>(2 * stride_)) {}

  // `factor(at)` gives the factors of the steps at a cursor. The statistics of packing then count all steps alike.
  template <class Factor>
  void fill(Factor factor) const {
    float* ones = factors_ + stride_;
    for (float* array : {factors_, ones}) std::fill(array + size_k_, array + stride_, 0.F);
    for_each_cursor(0, size_k_, [&](auto at) {
      at.store(factors_, factor(at) * (format_ == NumberFormat::int8 ? rotation_factors(at.column) : int16_gain));
      at.store(ones, Floats(1.F));
    });
  }

  void leave_out(Index step) const { factors_[step] = 0; }

  Scaling get() const {
    if (format_ == NumberFormat::bfloat16) return {};
    return {factors_, factors_ + stride_, format_ == NumberFormat::int8 ? 1 : 1 / int16_gain};
  }

 private:
  // int16 takes the squares of a line, which this keeps in range for values from 1e-19 to 1e10, such as gradients.
  static constexpr float int16_gain = 0x1p24F;

  NumberFormat format_;
  Index size_k_, stride_;
  float* factors_;
};

}  // namespace imbrex::tile::cpu
