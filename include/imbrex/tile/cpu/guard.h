// Keeps the error of int16 products within twice TF32's, for each row and column of the result.
//
// Balancing cannot cure outliers that only a few rows have. Rounding to a step d errs by d^2 / 12 in the mean
// square, whatever the value, while TF32's error is relative to each value. Where a lane's expected error is over
// its allowance, the blocks that are to blame are flagged, and computed in float.
#pragma once

#include "imbrex/tile/cpu/pack_pairs.h"

namespace imbrex::tile::cpu {

inline void guard(const Context& context, const Rounding& own, const Rounding& other) {
  constexpr float tf32_error = 2.94e-4F, most_error = 2 * tf32_error * Balance::top;
  Temporaries temporaries(context);
  auto* totals = temporaries.take<Pair<float>>(own.blocks);
  for (Index block = 0; block < own.blocks; ++block) {
    const auto total = [&](const float* values) {
      return row_sum(make_row(RowWalk{other.stride}, values + block * other.stride));
    };
    totals[block] = {total(other.squares) / 12, total(other.steps) / 12};
  }
  for (Index lane = 0; lane < own.stride; lane += width) {
    const auto excess = [&](Index block) {
      const Index at = block * own.stride + lane;
      const Floats error = load(own.steps + at) * totals[block].first + load(own.squares + at) * totals[block].second;
      return error - load(own.signal + at) * (most_error * most_error);
    };
    Floats total = 0.F;
    for (Index block = 0; block < own.blocks; ++block) total = total + excess(block);
    if (fold_lanes(MaxFold{}, total) <= 0) continue;
    for (Index block = 0; block < own.blocks; ++block) {
      const Floats blame = min(total, excess(block));
      for (int i = 0; i < width; ++i) {
        if (blame.raw[i] > 0) own.flag(lane + i, block) = 1;
      }
    }
  }
}

// The share of a product's tiles and blocks that either operand has flagged.
inline double share_in_float(const Rounding& a, Index rows, const Rounding& b, Index columns) {
  double total = 0;
  for (Index block = 0; block < a.blocks; ++block) {
    const auto unflagged = [&](const Rounding& side, Index lanes) {
      Index count = 0;
      for (Index lane = 0; lane < lanes; lane += side.panel_lanes) count += side.flag(lane, block) == 0 ? 1 : 0;
      return static_cast<double>(count) / static_cast<double>(ceil_div(lanes, side.panel_lanes));
    };
    total += 1 - unflagged(a, rows) * unflagged(b, columns);
  }
  return total / static_cast<double>(a.blocks);
}

}  // namespace imbrex::tile::cpu
