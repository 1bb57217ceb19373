#pragma once

#include "imbrex/kernels/vocabulary.h"

namespace imbrex::kernels {

// What dropout multiplies the element at a position by.
class DropoutFactor {
 public:
  IMBREX_KERNEL explicit DropoutFactor(double probability, Random random = Random(0))
      : random_(random),
        last_dropped_(static_cast<std::uint32_t>(::ceil(probability * 4294967295.0))),
        scale_(probability < 1 ? static_cast<float>(1 / (1 - probability)) : 0.F) {}

  IMBREX_KERNEL void reseed(std::uint64_t seed) { random_ = Random(seed); }
  IMBREX_KERNEL bool drops() const { return last_dropped_ != 0; }

  // Returns the factors of the elements that lie `count` places further on.
  IMBREX_KERNEL DropoutFactor after(Index count) const {
    DropoutFactor later = *this;
    later.random_ = random_.after(count);
    return later;
  }

  // A packed row gets the mask of its place in the padded tensor, which is `skipped` rows further on.
  template <class Positions>
  IMBREX_KERNEL auto of_packed_row(Positions positions, Index skipped) const {
    return after(skipped * positions.walk.length)(positions);
  }

  template <class Positions>
  IMBREX_KERNEL auto operator()(Positions positions) const {
    if constexpr (is_expression<Positions>) {
      return elementwise(*this, positions);
    } else {
      return where(random_.bits(positions) > last_dropped_, scale_, 0.F);
    }
  }

 private:
  Random random_;
  std::uint32_t last_dropped_;
  float scale_;
};

// Its own backward.
template <class T>
struct Dropout {
  using Operands = List<In<T>, Position, Out<T>>;
  DropoutFactor factor;

  IMBREX_KERNEL void reseed(std::uint64_t seed) { factor.reseed(seed); }

  template <class V, class Bits>
  IMBREX_KERNEL void operator()(V x, Bits position, V& y) const {
    y = x * factor(position);
  }
};

template <class T>
struct PackedDropout {
  using Operands = List<In<T>, Position, PerRow<Index>, Out<T>>;
  DropoutFactor factor;

  IMBREX_KERNEL void reseed(std::uint64_t seed) { factor.reseed(seed); }

  template <class Row, class Positions, class Result>
  IMBREX_KERNEL void operator()(Row x, Positions positions, Index skipped, Result y) const {
    store(y = x * factor.of_packed_row(positions, skipped));
  }
};

}  // namespace imbrex::kernels
