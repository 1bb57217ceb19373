// Rounds and packs the input of a weight's product, and sets aside what has to stay in float.
//
// A packed weight cannot be balanced against each input. So the few features that are far larger than the rest are left
// out here, and are multiplied in float. So are the few tokens that the format would spoil.
#pragma once

#include "imbrex/tile/cpu/gemm/guard.h"
#include "imbrex/tile/cpu/gemm/pack_pending.h"
#include "imbrex/tile/cpu/gemm/packed_weight.h"

namespace imbrex::tile::cpu {

class RoundedInput {
 public:
  // It only takes the memory, which lasts as long as it does.
  RoundedInput(const Context& context, const MicroKernel& kernel, const GemmWork& work)
      : kernel_(kernel),
        temporaries_(context),
        is_forward_(work.is_forward),
        scaling_(temporaries_, kernel.format, work.size_k),
        packed_(packed_matrix(temporaries_, {kernel, kernel.a, work.result.shape.rows(), work.size_k},
                              operands_of(work).first, work.size_k, scaling_.get(), /*sums=*/true)),
        room_for_sums_(packed_.sums),
        step_squares_(temporaries_.take<float>(work.size_k)),
        exact_rows_(temporaries_.take<Index>(rows())),
        outlier_values_(temporaries_.take<float>(rows() * most_outliers())) {}

  bool is_of(const MicroKernel& kernel, const GemmWork& work) const {
    const AnyMatrix own = packed_.source.matrix, other = operands_of(work).first.matrix;
    return &kernel == &kernel_ && own.data == other.data && own.column_stride == other.column_stride &&
           own.format == other.format && rows() == work.result.shape.rows() && packed_.size_k == work.size_k &&
           is_forward_ == work.is_forward;
  }

  // Does nothing if it already holds what this weight needs.
  void round_for(const Context& context, const PackedWeight& weight, bool centre_runs_along_k) {
    if (std::exchange(is_plain_, weight.recipe().is_plain()) && is_plain_) return;
    const float* sizes = weight.step_sizes();
    packed_.sums = weight.centre() != nullptr ? room_for_sums_ : nullptr;
    packed_.scaling.sum_weights = centre_runs_along_k ? weight.centre() : nullptr;
    if (kernel_.format == NumberFormat::bfloat16) return pack(context);
    scaling_.fill([&](auto at) { return sizes != nullptr ? at.load(sizes) : Floats(1.F); });
    choose_outliers(context, sizes);
    look_for_weak_steps();
    pack(context);
    find_exact_rows(context);
  }

  const PackedMatrix& packed() const { return packed_; }
  Indices exact_rows() const { return {exact_rows_, exact_count_}; }
  Indices outliers() const { return {outliers_, outlier_count_}; }
  Matrix<const float> outlier_values() const { return {outlier_values_, outlier_count_, 1}; }  // Each is a column.

  // These come from a sample of the rows, after the weight's step sizes. The mean leaves the outliers out.
  const float* step_squares() const { return step_squares_; }
  float rounded_mean() const { return rounded_mean_; }
  bool has_weak_steps() const { return has_weak_steps_; }

 private:
  static constexpr Index outliers_at_any_size = 32;

  Index rows() const { return packed_.source.lines; }

  // A feature in float costs as much as four in int8, so these add a twelfth at most.
  Index most_outliers() const { return std::clamp<Index>(packed_.size_k / 48, 4, outliers_at_any_size); }

  // Takes the largest of the features whose mean square, in a sample of the rows, is many times the usual one.
  void choose_outliers(const Context& context, const float* sizes) {
    constexpr float least_ratio = 12;
    const Index size_k = packed_.size_k;
    Temporaries temporaries(context);
    float* squares = step_squares_;
    if (const PendingInput* missing = missing_input(context)) {
      const LineSample lines(packed_.source);
      for_each_span(context, lines.runs(), 1, LineSample::run_lines * size_k, [&](Span run) {
        missing->call_compute(*missing, lines.choice(run.first).lines, lines.choice(run.first).spacing);
      });
    }
    const SampledSquares sample(context, temporaries, {packed_.source, {}}, size_k);
    for_each_cursor(0, size_k, [&](auto at) {
      at.store(squares, sample.of_a(at) * (sizes != nullptr ? at.load(sizes) * at.load(sizes) : 1.F));
    });
    const float least = least_ratio * usual_square(squares, size_k);
    outlier_count_ = 0;
    if (!(row_max(make_row(RowWalk{size_k}, squares)) > least)) return;
    auto* candidates = temporaries.take<Index>(size_k);
    Index* end = candidates;
    for (Index k = 0; k < size_k; ++k) {
      if (squares[k] > least) *end++ = k;
    }
    outlier_count_ = std::min<Index>(end - candidates, most_outliers());
    std::partial_sort_copy(candidates, end, outliers_, outliers_ + outlier_count_, [&](Index a, Index b) {
      return squares[a] != squares[b] ? squares[a] > squares[b] : a < b;
    });
    for (const Index k : outliers()) scaling_.leave_out(k);
  }

  // A line of the weight may have all its size on a part of the steps, but not on a tenth. So unless more than that
  // share is weak in the input, no column can lose much of its signal.
  void look_for_weak_steps() {
    const auto size_k = static_cast<float>(packed_.size_k);
    const auto squares = make_row(RowWalk{packed_.size_k}, step_squares_);
    const auto is_rounded = make_row(RowWalk{packed_.size_k}, packed_.scaling.factors) != 0.F;
    rounded_mean_ = row_sum(where(is_rounded, squares, 0.F)) / size_k;
    has_weak_steps_ = row_sum(where(is_rounded && squares < rounded_mean_ / 12, 1.F, 0.F)) > size_k / 10;
  }

  void pack(const Context& context) const {
    const auto gather = [&](Span rows, AnyMatrix values) { gather_outliers(rows, values); };
    if (PendingInput* missing = missing_input(context))
      return pack_pending(context, *missing, kernel_.a, packed_, gather);
    pack_operands(context, {&kernel_.a, &packed_});
    if (outlier_count_ == 0) return;
    for_each_span(context, rows(), 64, line_floats * outlier_count_,
                  [&](Span some) { gather(some, packed_.source.matrix.from(0, some.first)); });
  }

  // `values` has the steps of just these rows.
  void gather_outliers(Span rows, AnyMatrix values) const {
    with_elements(values, [&](auto source) {
      float* to = outlier_values_ + rows.first * outlier_count_;
      for (Index row = 0; row < rows.count; ++row) {
        for (const Index k : outliers()) *to++ = static_cast<float>(*source.at(k, row));
      }
    });
  }

  // A token as large as all the others together would spoil each column in which its own terms are small.
  void find_exact_rows(const Context& context) {
    const auto add = [&](Index row) { exact_rows_[exact_count_++] = row; };
    exact_count_ = 0;
    if (kernel_.format == NumberFormat::int8 && is_forward_) {
      for_each_outlying_token(context, packed_, add);
    } else {
      for_each_outlying_token(context, packed_, add, /*least_ratio=*/static_cast<float>(rows()));
    }
    if (!packed_.has_flags()) return;
    // int16 flags the panels in which some row is too small for its squares.
    const Index outlying = exact_count_;
    for (Index row = 0; row < rows(); ++row) {
      const std::uint8_t* flags = &packed_.flag(row, 0);
      if (std::count(flags, flags + packed_.blocks, 1) > 0 &&
          !std::binary_search(exact_rows_, exact_rows_ + outlying, row))
        add(row);
    }
    std::sort(exact_rows_, exact_rows_ + exact_count_);
    packed_.clear_flags();
  }

  const MicroKernel& kernel_;
  Temporaries temporaries_;
  bool is_forward_, is_plain_ = false;
  FixedScaling scaling_;
  PackedMatrix packed_;
  float* room_for_sums_;
  float* step_squares_;
  float rounded_mean_ = 0;
  bool has_weak_steps_ = false;
  Index *exact_rows_, exact_count_ = 0;
  Index outliers_[outliers_at_any_size] = {}, outlier_count_ = 0;
  float* outlier_values_;
};

}  // namespace imbrex::tile::cpu
