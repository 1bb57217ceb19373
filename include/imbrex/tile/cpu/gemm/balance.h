// Evens out the two operands of a product along K, before they are rounded.
//
// A feature that is huge in A and tiny in B would take all of A's digits and get none of B's. Multiplying
// step k of A by a factor and dividing B's by it changes no product, and equal norms make the error least.
#pragma once

#include <atomic>
#include <cmath>

#include "imbrex/tile/cpu/gemm/step_norms.h"

namespace imbrex::tile::cpu {

class Balance {
 public:
  Balance(const Context& context, Temporaries& temporaries, Pair<Operand> operands, Index size_k)
      : of_a_(temporaries.take<float>(3 * size_k)), of_b_(of_a_ + size_k), weights_(of_b_ + size_k) {
    Temporaries passing(context);
    auto* a = passing.take<double>(2 * size_k);
    double* b = a + size_k;
    measure_step_norms(context, operands, size_k, {a, b});
    double largest = 0;
    for (Index k = 0; k < size_k; ++k) {
      is_usable_ &= std::isfinite(a[k] + b[k]);
      largest = std::max(largest, a[k] * b[k]);
    }
    // The largest step gets a norm of `top` on both sides, which leaves the most room below it for squares.
    worth_ = static_cast<float>(std::min(std::sqrt(largest) / top, 1e30));
    is_usable_ &= worth_ > 1e-18F && worth_ < 1e18F;
    if (!is_usable_) return;
    constexpr Index cost = 48;  // A step takes a root and four divisions, in double precision.
    std::atomic<bool> are_normal = true;
    for_each_span(context, size_k, 8 * line_floats, cost, [&](Span steps) {
      if (!set_factors(steps, a, b, largest)) are_normal.store(false, std::memory_order_relaxed);
    });
    is_usable_ = are_normal;
  }

  // Returns false for operands that hold NaN or infinity, are all zero, or are near the ends of float's range.
  bool is_usable() const { return is_usable_; }

  // A weight is the step's squared norm after balancing, as a share of the largest.
  Scaling of_a() const { return {of_a_, weights_, worth_}; }
  Scaling of_b() const { return {of_b_, weights_, worth_}; }

  static constexpr double top = 1 << 10;

 private:
  // `a` and `b` hold the steps' norms. Returns whether every factor is zero or a normal float.
  bool set_factors(Span steps, const double* a, const double* b, double largest) const {
    for (Index k = steps.first; k < steps.end(); ++k) {
      const double norm = top * std::sqrt(a[k] * b[k] / largest);
      of_a_[k] = norm > 0 ? static_cast<float>(norm / a[k]) : 0;
      of_b_[k] = norm > 0 ? static_cast<float>(norm / b[k]) : 0;
      weights_[k] = static_cast<float>(norm * norm / (top * top));
      if (norm != 0 && !(std::isnormal(of_a_[k]) && std::isnormal(of_b_[k]))) return false;
    }
    return true;
  }

  float *of_a_, *of_b_, *weights_;
  float worth_ = 0;
  bool is_usable_ = true;
};

}  // namespace imbrex::tile::cpu
