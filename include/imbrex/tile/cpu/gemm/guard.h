// Finds the lines of an operand whose results would be too wrong, and flags their blocks to be computed in float.
//
// Balancing cannot cure outliers that only a few lines have. Rounding to a step d errs by d^2 / 12 in the mean
// square, whatever the value, so a line's expected error follows from its steps.
#pragma once

#include <cfloat>

#include "imbrex/tile/cpu/gemm/balance.h"
#include "imbrex/tile/functions.h"

namespace imbrex::tile::cpu {

// `excess(place, block)` is how far a vector of lines' squared error in a block is over its allowance, or NaN. Where a
// line's total is over, the blocks that are to blame are flagged.
template <class Excess>
void flag_lines(const PackedMatrix& packed, Span lines, Excess excess) {
  for (Index line = lines.first; line < lines.end(); line += width) {
    const auto over = [&](Index block) {
      const Floats value = excess(block * packed.stride + line, block);
      return where(value == value, value, infinity);  // NOLINT(misc-redundant-expression)
    };
    Floats total = 0.F;
    for (Index block = 0; block < packed.blocks; ++block) total = total + over(block);
    if (fold_lanes(MaxFold{}, total) <= 0) continue;
    for (Index block = 0; block < packed.blocks; ++block) {
      const Floats blame = min(total, over(block));
      for (int i = 0; i < width; ++i) {
        if (blame.raw[i] > 0) packed.flag(line + i, block) = 1;
      }
    }
  }
}

// A task takes whole panels, since the lines of a panel share their flags.
template <class Excess>
void flag_blocks(const Context& context, const PackedMatrix& packed, Excess excess) {
  for_each_span(context, packed.source.lines, packed.panel_lines * width, 3 * packed.blocks,
                [&](Span lines) { flag_lines(packed, lines, excess); });
}

// Keeps each row's and column's error within twice that of TF32, which is relative to each value.
inline void guard_int16(const Context& context, const PackedMatrix& own, const PackedMatrix& other) {
  constexpr float tf32_error = 2.94e-4F, most_error = 2 * tf32_error * Balance::top;
  Temporaries temporaries(context);
  auto* totals = temporaries.take<Pair<float>>(own.blocks);
  for_each_span(context, own.blocks, 1, 2 * other.stride, [&](Span one) {
    const Index block = one.first;
    const auto total = [&](const float* values) {
      return row_sum(make_row(RowWalk{other.stride}, values + block * other.stride));
    };
    totals[block] = {total(other.squares) / 12, total(other.steps) / 12};
  });
  flag_blocks(context, own, [&](Index place, Index block) {
    const Floats error =
        load(own.steps + place) * totals[block].first + load(own.squares + place) * totals[block].second;
    return error - load(own.signal + place) * (most_error * most_error);
  });
}

// Keeps each row's and column's error within five times the usual one. It takes the other operand's lines to be as
// the weights say, and its rounding to add as much again.
inline void guard_int8(const Context& context, const PackedMatrix& own) {
  constexpr float most_error = 0.05F;
  Temporaries temporaries(context);
  auto* totals = temporaries.take<float>(own.blocks);
  for (Index block = 0; block < own.blocks; ++block)
    totals[block] = 2 * row_sum(make_row(RowWalk{own.block_k}, own.scaling.weights + block * own.block_k)) / 12;
  flag_blocks(context, own, [&](Index place, Index block) {
    return load(own.steps + place) * totals[block] - load(own.signal + place) * (most_error * most_error);
  });
}

// Visits the few tokens that are far larger than the rest, such as a language model's first. One layer adds their
// massive activations and a later one cancels them, which leaves their rounding errors beside values of the usual size.
// Such a token has at least `least_ratio` times the usual signal. A token that is not finite is visited too.
template <class Visit>
void for_each_outlying_token(const Context& context, const PackedMatrix& tokens, Visit visit,
                             float least_ratio = 1.5F) {
  constexpr float least_deviations = 6;  // They are deviations of the logarithm of a token's signal.
  const Index count = tokens.source.lines;
  Temporaries temporaries(context);
  auto* sizes = temporaries.take<float>(count);
  for_each_span(context, count, 16 * line_floats, tokens.blocks + 4, [&](Span some) {
    for_each_cursor(some.first, some.end(), [&](auto at) {
      Floats signal = 0.F;
      for (Index block = 0; block < tokens.blocks; ++block)
        signal = signal + at.load(tokens.signal + block * tokens.stride);
      at.store(sizes, log(signal));
    });
  });
  const auto size = make_row(RowWalk{count}, sizes);
  const auto total = [&](auto value) { return row_sum(where(abs(size) < infinity, value, 0.F)); };  // not of zeros
  const float counted = total(1.F), mean = total(size) / counted, deviation = total(abs(size - mean)) / counted;
  const float limit = mean + std::max(least_deviations * deviation, std::log(least_ratio));
  for (Index token = 0; token < count; ++token) {
    if (sizes[token] > limit || !(sizes[token] < infinity)) visit(token);
  }
}

// Returns the share of a product's tiles and blocks that either operand has flagged.
inline double share_in_float(const PackedMatrix& a, const PackedMatrix& b) {
  if (!a.has_flags() && !b.has_flags()) return 0;  // The usual case is found without counting.
  double total = 0;
  for (Index block = 0; block < a.blocks; ++block) {
    const auto unflagged = [&](const PackedMatrix& side) {
      const Index panels = ceil_div(side.source.lines, side.panel_lines);
      Index count = 0;
      for (Index panel = 0; panel < panels; ++panel) count += side.in_float[panel * side.blocks + block] == 0 ? 1 : 0;
      return static_cast<double>(count) / static_cast<double>(panels);
    };
    total += 1 - unflagged(a) * unflagged(b);
  }
  return total / static_cast<double>(a.blocks);
}

}  // namespace imbrex::tile::cpu
