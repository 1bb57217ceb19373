// Runs attention's mathematics on accumulators, where they lie in a warp's registers.
#pragma once

#include "imbrex/tile/cuda/fragments.cuh"
#include "imbrex/tile/cuda/row_walk.cuh"

namespace imbrex::tile::cuda {

// e^(scale x) by the hardware's exponential, for weights that will be rounded to 16 bits.
//
// Folding the subtraction of the maximum in too would save an instruction. But the largest weight would then be 1 only
// to the rounding of the score, which goes wrong for large ones.
class FastExp {
 public:
  IMBREX_DEVICE explicit FastExp(float scale = 1) : factor_(scale * 1.44269504F) {}

  template <class X>
  IMBREX_DEVICE auto operator()(X x) const {
    return elementwise([factor = factor_](float one) { return fast_exp2(one * factor); }, x);
  }

 private:
  float factor_;
};

// One of a thread's two rows of sums.
struct AccumulatorRow {
  Accumulator* sums;
  int first;  // 0 or 2
};

// Along a row of sums, which four neighbouring threads share.
template <unsigned Tiles>
struct QuadWalk {
  struct Cursor {
    using Floats = float;
    unsigned tile;
    int column;

    IMBREX_DEVICE float load(AccumulatorRow row) const { return row.sums[tile].at[row.first + column]; }
    IMBREX_DEVICE void store(AccumulatorRow row, float x) const { row.sums[tile].at[row.first + column] = x; }

    IMBREX_DEVICE std::uint32_t load(Counter counter) const {
      return counter.first + (8 * tile + column_of_sum(column)) * counter.step;
    }
  };

  template <class Visit>
  IMBREX_DEVICE void each(Visit visit) const {
    IMBREX_UNROLL
    for (unsigned tile = 0; tile < Tiles; ++tile) {
      visit(Cursor{tile, 0});
      visit(Cursor{tile, 1});
    }
  }

  template <class Fold, class E>
  IMBREX_DEVICE Totals<float, 1> reduce(Fold fold, const E& value) const {
    // `fmaxf` passes over NaN as that fold does, in one instruction for two.
    const auto step = [&](float a, float b) { return std::is_same_v<Fold, MaxFold> ? ::fmaxf(a, b) : fold(a, b); };
    float totals[2] = {Fold::identity, Fold::identity};
    each([&](Cursor cursor) { totals[cursor.column] = step(totals[cursor.column], value.at(cursor)); });
    return {{fold_lanes<4>(step, step(totals[0], totals[1]))}};
  }
};

// A row of one score, since a transposed tile has another query in each column.
struct OneScore {
  using Floats = float;

  template <class Visit>
  IMBREX_DEVICE void each(Visit visit) const {
    visit(*this);
  }

  IMBREX_DEVICE static float load(const float* score) { return *score; }
  IMBREX_DEVICE static std::uint32_t load(Counter position) { return position.first; }
  IMBREX_DEVICE static void store(float* score, float x) { *score = x; }
};

IMBREX_DEVICE Counter dropout_position(const AttentionWork& work, Index query, Index key) {
  return {static_cast<std::uint32_t>(query * work.scores.columns() + key), 1};
}

// Each of a thread's two rows has a factor.
template <unsigned Tiles>
IMBREX_DEVICE void scale_rows(Accumulator (&sums)[Tiles], Pair<float> factors) {
  IMBREX_UNROLL
  for (unsigned i = 0; i < 4 * Tiles; ++i) sums[i / 4].at[i % 4] *= i % 4 < 2 ? factors.first : factors.second;
}

// Keeps the online softmax of a warp's 16 queries.
template <class Body>
class OnlineSoftmax {
 public:
  IMBREX_DEVICE OnlineSoftmax(const AttentionWork& work, Index head, Index first_query)
      : work_(work), head_(head), first_query_(first_query) {}

  // Turns scores into weights, and returns what the output so far must be scaled by.
  template <unsigned Tiles, class Dropout, class Exp>
  IMBREX_DEVICE Pair<float> step(Accumulator (&scores)[Tiles], Index first_key, Dropout dropout, Exp exponential) {
    float factors[2];
    IMBREX_UNROLL
    for (int row = 0; row < 2; ++row) {
      const QuadWalk<Tiles> walk;
      const Counter positions = dropout_position(work_, first_query_ + row_of_sum(2 * row), first_key);
      factors[row] = Body::online_softmax_step(make_row(walk, AccumulatorRow{scores, 2 * row}), maxima_[row],
                                               sums_[row], dropout, make_row(walk, positions), exponential);
    }
    return {factors[0], factors[1]};
  }

  IMBREX_DEVICE Pair<float> inverse_sums() const { return {Body::inverse_sum(sums_[0]), Body::inverse_sum(sums_[1])}; }

  // `scale` is what the exponential had folded in.
  IMBREX_DEVICE void write_statistics(float scale = 1) const {
    if (column_of_sum(0) > 0) return;
    const auto statistics = entered(work_.scores, work_.statistics, {head_, 0, 0}).template as<float>();
    IMBREX_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Index query = first_query_ + row_of_sum(2 * row);
      if (query >= work_.scores.rows()) continue;
      write(statistics.at(0, query), maxima_[row] * scale);
      write(statistics.at(1, query), sums_[row]);
    }
  }

 private:
  const AttentionWork& work_;
  Index head_, first_query_;
  float maxima_[2] = {-infinity, -infinity}, sums_[2] = {};
};

}  // namespace imbrex::tile::cuda
