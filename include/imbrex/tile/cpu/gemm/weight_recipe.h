// Decides how a weight is rounded to integers, from its own values alone.
//
// A general product balances each operand against the other, so its packed weight suits one input only. Here the
// weight's steps are given one size, unless they have nearly that already. Every step of an input then counts alike, so
// each row of the result has the usual relative error, whatever the row holds. No guard has to look at the input.
//
// A column has that error too, unless the input is large where the weight's line is small. So a line whose size lies in
// a few places is computed in float, as are the input's largest features. weight_gemm.h checks what remains.
#pragma once

#include <cmath>

#include "imbrex/tile/cpu/gemm/centring.h"
#include "imbrex/tile/cpu/gemm/weight_survey.h"

namespace imbrex::tile::cpu {

// An error may grow by this factor over the usual one. At "high" that is a little under twice TF32's error.
constexpr float most_growth = 3.5F;

// Returns the square whose fourth root is the mean of all the fourth roots. Outliers hardly move it.
inline float usual_square(const float* squares, Index count) {
  const float root = row_sum(sqrt(sqrt(make_row(RowWalk{count}, squares)))) / static_cast<float>(count);
  return root * root * root * root;
}

// A step of zeros stays so.
inline Floats inverse_size(Floats size) { return where(size > 0.F, 1.F / size, 0.F); }

// It is the head of a packed weight's memory, so it holds no pointer.
struct WeightRecipe {
  static constexpr Index most_exact_lines = 32;

  bool is_usable = true;  // Otherwise the weight is not finite, is out of range, or has too many uneven lines.
  bool is_centred = false, is_equalised = false;
  Index exact_count = 0;
  Index exact_lines[most_exact_lines] = {};

  // An input that is rounded for one such weight serves all the others.
  bool is_plain() const { return !is_centred && !is_equalised; }
};

class RecipeChoice {
 public:
  RecipeChoice(const Context& context, Temporaries& temporaries, const StoredWeight& weight, NumberFormat format)
      : weight_(weight) {
    if (format == NumberFormat::bfloat16) return;  // Each value has an exponent of its own.
    if (format == NumberFormat::int8) centre = centre_of(context, temporaries, weight);
    recipe.is_centred = centre != nullptr;
    const WeightSurvey survey(temporaries, weight, centre);
    survey.measure(context, nullptr);
    recipe.is_usable = is_in_range(survey.steps());
    if (!recipe.is_usable) return;
    Index live_steps = weight.size_k();
    if (!are_even(survey.steps().squares)) {
      live_steps = equalise(temporaries, survey.steps().squares);
      survey.measure(context, inverse_sizes_);
    }
    line_squares = survey.lines().squares;
    find_uneven_lines(survey.lines(), live_steps);
  }

  WeightRecipe recipe;
  const float* centre = nullptr;
  const float* line_squares = nullptr;  // They are of the lines as those are rounded.
  float* step_sizes = nullptr;          // They multiply the input and divide the weight, if it is equalised.

 private:
  auto steps(const float* values) const { return make_row(RowWalk{weight_.size_k()}, values); }
  float mean(const float* squares) const { return row_sum(steps(squares)) / static_cast<float>(weight_.size_k()); }

  bool is_in_range(SizeSums sums) const {
    const auto squares = steps(sums.squares);
    return row_sum(where(steps(sums.roots) == 0.F, 0.F, where(squares > 1e-20F && squares < 1e16F, 0.F, 1.F))) == 0;
  }

  // An input that lives on the weakest step must keep its digits, and strong steps must not take those of the rest.
  bool are_even(const float* squares) const {
    const float weakest = -row_max(-steps(squares)), average = mean(squares);
    return weakest * (most_growth * most_growth) >= average &&
           average <= 1.5F * usual_square(squares, weight_.size_k());
  }

  // Returns the number of steps that are not all zeros. One that is silences the input's.
  Index equalise(Temporaries& temporaries, const float* squares) {
    recipe.is_equalised = true;
    step_sizes = temporaries.take<float>(weight_.size_k());
    inverse_sizes_ = temporaries.take<float>(weight_.size_k());
    const float average = mean(squares);
    for_each_cursor(0, weight_.size_k(), [&](auto at) {
      const Floats size = sqrt(at.load(squares) / average);
      at.store(step_sizes, size);
      at.store(inverse_sizes_, inverse_size(size));
    });
    return weight_.size_k() - std::count(squares, squares + weight_.size_k(), 0.F);
  }

  // A line's step follows its root mean square, and its smallest signal follows its usual value.
  void find_uneven_lines(SizeSums sums, Index live_steps) {
    constexpr float gaussian_ratio = 1.48F;
    const Index most = std::min(WeightRecipe::most_exact_lines, weight_.lines() / 16);
    const float share = 1 / static_cast<float>(live_steps);
    for (Index line = 0; line < weight_.lines() && recipe.is_usable; ++line) {
      const float root = sums.roots[line] * share, allowed = most_growth * gaussian_ratio * root * root;
      if (sums.squares[line] * share <= allowed * allowed) continue;
      recipe.is_usable = recipe.exact_count < most;
      if (recipe.is_usable) recipe.exact_lines[recipe.exact_count++] = line;
    }
  }

  const StoredWeight& weight_;
  float* inverse_sizes_ = nullptr;
};

}  // namespace imbrex::tile::cpu
