// Evens out the two operands of a product along the depth, before they are rounded.
//
// A feature that is huge in A and tiny in B would take all of A's digits and get none of B's. Multiplying
// step k of A by a factor and dividing B's by it changes no product, and equal norms make the error least.
#pragma once

#include <cfloat>
#include <cmath>

#include "imbrex/tile/cpu/micro_kernel_record.h"
#include "imbrex/tile/cpu/row_walk.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

class Balance {
 public:
  Balance(const Context& context, Temporaries& temporaries, Pair<Operand> operands, Index depth)
      : depth_(depth), of_a_(temporaries.take<float>(3 * depth)), of_b_(of_a_ + depth), weights_(of_b_ + depth) {
    Temporaries passing(context);
    auto* a = passing.take<double>(2 * depth);
    double* b = a + depth;
    measure(context, operands, {a, b});
    double largest = 0;
    for (Index k = 0; k < depth; ++k) {
      is_usable_ &= std::isfinite(a[k] + b[k]);
      largest = std::max(largest, a[k] * b[k]);
    }
    // The largest step gets a norm of `top` on both sides, which leaves the most room below it for squares.
    worth_ = static_cast<float>(std::min(std::sqrt(largest) / top, 1e30));
    is_usable_ &= worth_ > 1e-18F && worth_ < 1e18F;
    for (Index k = 0; k < depth && is_usable_; ++k) {
      const double norm = top * std::sqrt(a[k] * b[k] / largest);
      of_a_[k] = norm > 0 ? static_cast<float>(norm / a[k]) : 0;
      of_b_[k] = norm > 0 ? static_cast<float>(norm / b[k]) : 0;
      weights_[k] = static_cast<float>(norm * norm / (top * top));
      is_usable_ = norm == 0 || (std::isnormal(of_a_[k]) && std::isnormal(of_b_[k]));
    }
  }

  // Not for operands that hold NaN or infinity, are all zero, or are near the ends of float's range.
  bool is_usable() const { return is_usable_; }

  // A weight is the step's squared norm after balancing, as a share of the largest.
  Scaling of_a() const { return {of_a_, weights_, worth_}; }
  Scaling of_b() const { return {of_b_, weights_, worth_}; }

  static constexpr double top = 1 << 10;

 private:
  // Small enough to share out, and fixed by the shape alone, since they fix the order of the sums.
  static constexpr Index piece_depth = 1024, most_pieces = 64;

  // The sum of squares underflows and overflows long before the values do. The largest value then stands in.
  struct Sizes {
    float *squares, *largest;
  };

  template <class T>
  IMBREX_FLATTEN static void measure(Matrix<T> x, Index depth, Index lines, Sizes sizes) {
    if (x.column_stride == 1) {
      for (Index k = 0; k < depth; ++k) {
        Twin<Floats> squares = 0.F, largest = 0.F;
        for_each_wide_cursor(
            0, lines, [&](auto at) { observe(at.load(Input<T>{x.at(k, 0), 2 * x.row_stride}), squares, largest); });
        sizes.squares[k] = fold_lanes(SumFold{}, squares.low + squares.high);
        sizes.largest[k] = fold_lanes(MaxFold{}, max(largest.low, largest.high));
      }
      return;
    }
    std::fill_n(sizes.squares, depth, 0.F);
    std::fill_n(sizes.largest, depth, 0.F);
    const auto observe_lines = [&](Index line, auto count) {
      for_each_cursor(0, depth, [&](auto at) {
        Floats squares = at.load(sizes.squares), largest = at.load(sizes.largest);
        unrolled<count>(
            [&](auto i) { observe(at.load(Input<T>{x.at(0, line + i), count * x.column_stride}), squares, largest); });
        at.store(sizes.squares, squares);
        at.store(sizes.largest, largest);
      });
    };
    Index line = 0;
    for (; line + 4 <= lines; line += 4) observe_lines(line, std::integral_constant<Index, 4>{});
    for (; line < lines; ++line) observe_lines(line, std::integral_constant<Index, 1>{});
  }

  template <class V>
  static void observe(V x, V& squares, V& largest) {
    squares = fma(x, x, squares);
    largest = max(abs(x), largest);
  }

  static void observe(Floats x, Twin<Floats>& squares, Twin<Floats>& largest) { observe(x, squares.low, largest.low); }

  void measure(const Context& context, Pair<Operand> operands, Pair<double*> norms) const {
    Temporaries temporaries(context);
    const Index down = ceil_div(depth_, piece_depth), stride = round_up(depth_, line_floats);
    const auto parts_of = [&](Operand operand) {
      return std::min(ceil_div(operand.lines, 512), ceil_div(most_pieces, down));
    };
    const Index a_parts = parts_of(operands.first), parts = a_parts + parts_of(operands.second);
    auto* partials = temporaries.take<float>(2 * parts * stride);
    const auto sizes_of = [&](Index part, Index k) {
      return Sizes{partials + 2 * part * stride + k, partials + (2 * part + 1) * stride + k};
    };

    const int workers = workers_for(context, parts * down, (operands.first.lines + operands.second.lines) * depth_);
    for_each_task(context, parts * down, workers, [&](Index task, int /*worker*/) {
      const Index part = task / down, k = task % down * piece_depth;
      const Operand operand = part < a_parts ? operands.first : operands.second;
      const Index own = part < a_parts ? part : part - a_parts, first = share(operand.lines, parts_of(operand), own);
      with_elements(operand.matrix.from(k, first), [&](auto x) {
        measure(x, std::min(piece_depth, depth_ - k), share(operand.lines, parts_of(operand), own + 1) - first,
                sizes_of(part, k));
      });
    });

    std::fill_n(norms.first, 2 * depth_, 0);
    for (Index part = 0; part < parts; ++part) {
      const Sizes sizes = sizes_of(part, 0);
      double* totals = part < a_parts ? norms.first : norms.second;
      for (Index k = 0; k < depth_; ++k) {
        const double least = static_cast<double>(sizes.largest[k]) * sizes.largest[k];
        totals[k] += sizes.squares[k] > FLT_MAX || sizes.squares[k] < least ? least : sizes.squares[k];
      }
    }
    for (Index k = 0; k < 2 * depth_; ++k) norms.first[k] = std::sqrt(norms.first[k]);
  }

  Index depth_;
  float *of_a_, *of_b_, *weights_;
  float worth_ = 0;
  bool is_usable_ = true;
};

}  // namespace imbrex::tile::cpu
