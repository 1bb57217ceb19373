// Measures how evenly a weight's size is spread over its steps and along its lines, in one pass over it.
#pragma once

#include "imbrex/tile/cpu/gemm/stored_weight.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

// Both arrays have a sum for each step, or for each line. A few large values make up the first, and hardly move the
// second, so together they show outliers.
struct SizeSums {
  float* squares;
  float* roots;  // They sum the roots of the absolute values, each good to 4%.
};

class WeightSurvey {
 public:
  // `centre` runs along the weight's rows and is subtracted first. It may be null.
  WeightSurvey(Temporaries& temporaries, const StoredWeight& weight, const float* centre)
      : weight_(weight),
        centre_(centre),
        stride_(round_up(weight.columns(), line_floats)),
        parts_(std::min(ceil_div(weight.rows(), fewest_rows), most_parts)),
        of_rows_{temporaries.take<float>(weight.rows()), temporaries.take<float>(weight.rows())},
        of_columns_{temporaries.take<float>(parts_ * stride_), temporaries.take<float>(parts_ * stride_)} {}

  SizeSums steps() const { return weight_.rows_are_lines() ? of_columns_ : of_rows_; }
  SizeSums lines() const { return weight_.rows_are_lines() ? of_rows_ : of_columns_; }

  // Each step is multiplied by its factor, if there are any. The shape alone fixes the order of the sums.
  void measure(const Context& context, const float* factors) const {
    const Index rows = weight_.rows(), columns = weight_.columns();
    const int workers = workers_for(context, parts_, rows * columns);
    Temporaries temporaries(context);
    const WorkerScratch scratch(temporaries, workers, rows_at_once * scratch_stride());
    for_each_task(context, parts_, workers, [&](Index part, int worker) {
      const SizeSums partial{of_columns_.squares + part * stride_, of_columns_.roots + part * stride_};
      for (float* sums : {partial.squares, partial.roots}) std::fill_n(sums, stride_, 0.F);
      Index row = share(rows, parts_, part);
      const Index end = share(rows, parts_, part + 1);
      for (; row + rows_at_once <= end; row += rows_at_once)
        add_rows<rows_at_once>(row, factors, partial, scratch[worker]);
      for (; row < end; ++row) add_rows<1>(row, factors, partial, scratch[worker]);
    });
    for_each_span(context, columns, 16 * line_floats, parts_ / 2, [&](Span some) { add_parts(some); });
  }

 private:
  static constexpr Index fewest_rows = 48, most_parts = 64, rows_at_once = 4;
  static constexpr float root_unit = 1.284e19F;

  // Halving a float's bits halves its exponent, and so gives its square root in units of `root_unit`.
  static Floats rough_root(Floats x) { return from_bits(to_bits(abs(x)) >> 1); }

  Index scratch_stride() const { return stride_ + StoredWeight::spare_floats; }

  const float* read(Index row, const float* factors, float* scratch) const {
    const Index columns = weight_.columns();
    const float* values = weight_.read(row, {0, columns}, scratch);
    if (centre_ == nullptr && factors == nullptr) return values;
    for_each_cursor(0, columns, [&](auto at) {
      const Floats centred = at.load(values) - (centre_ != nullptr ? at.load(centre_) : 0.F);
      const Floats factor = factors == nullptr ? 1.F : weight_.rows_are_lines() ? at.load(factors) : factors[row];
      at.store(scratch, centred * factor);
    });
    return scratch;
  }

  template <Index Count>
  IMBREX_FLATTEN void add_rows(Index first, const float* factors, SizeSums partial, float* scratch) const {
    const float* rows[Count];
    for (Index i = 0; i < Count; ++i) rows[i] = read(first + i, factors, scratch + i * scratch_stride());
    const Index ahead = Count * weight_.columns();
    Floats squares[Count], roots[Count];
    unrolled<Count>([&](auto i) { squares[i] = roots[i] = 0.F; });
    for_each_cursor(0, weight_.columns(), [&](auto at) {
      Floats column_squares = load(partial.squares + at.column), column_roots = load(partial.roots + at.column);
      unrolled<Count>([&](auto i) {
        const Floats x = at.load(Input<float>{rows[i], ahead}), root = rough_root(x);
        squares[i] = fma(x, x, squares[i]), roots[i] = roots[i] + root;
        column_squares = fma(x, x, column_squares), column_roots = column_roots + root;
      });
      store(partial.squares + at.column, column_squares);
      store(partial.roots + at.column, column_roots);
    });
    unrolled<Count>([&](auto i) {
      of_rows_.squares[first + i] = fold_lanes(SumFold{}, squares[i]);
      of_rows_.roots[first + i] = fold_lanes(SumFold{}, roots[i]) * root_unit;
    });
  }

  // The totals replace the first part's sums.
  void add_parts(Span columns) const {
    const auto add = [&](float* sums, float unit) {
      for_each_cursor(columns.first, columns.end(), [&](auto at) {
        Floats total = 0.F;
        for (Index part = 0; part < parts_; ++part) total = total + at.load(sums + part * stride_);
        at.store(sums, total * unit);
      });
    };
    add(of_columns_.squares, 1);
    add(of_columns_.roots, root_unit);
  }

  const StoredWeight& weight_;
  const float* centre_;
  Index stride_, parts_;
  SizeSums of_rows_, of_columns_;  // The latter has a row for each part.
};

}  // namespace imbrex::tile::cpu
