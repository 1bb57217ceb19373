// The `attention` schedule, forward: a block holds some queries, and the keys and values stream past.
#pragma once

#include "imbrex/tile/cuda/hopper/sweep.cuh"
#include "imbrex/tile/cuda/row_walk.cuh"
#include "imbrex/tile/cuda/score_rule.cuh"
#include "imbrex/tile/cuda/sides.cuh"

namespace imbrex::tile::cuda {

// One of a thread's two rows of sums.
struct SumsRow {
  Sums* sums;
  int first;  // 0 or 2
};

// Along a row of sums, which four neighbouring threads share.
template <unsigned Tiles>
struct QuadWalk {
  struct Cursor {
    using Floats = float;
    unsigned tile;
    int column;

    IMBREX_DEVICE float load(SumsRow row) const { return row.sums[tile].at[row.first + column]; }
    IMBREX_DEVICE void store(SumsRow row, float x) const { row.sums[tile].at[row.first + column] = x; }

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
    float total = Fold::identity;
    each([&](Cursor cursor) { total = fold(total, value.at(cursor)); });
    return {{fold_lanes<4>(fold, total)}};
  }
};

template <class Plan, class Body>
struct AttentionKernel : Plan::Limits {
  Body body;
  AttentionWork work;
  Plan sweep;

  IMBREX_DEVICE void operator()() const {
    const Index head = sweep.head(), first_query = sweep.warp_row(), keys = work.scores.columns();
    const auto dropout = seeded(body, work.seed).dropout_of(head);
    const ScoreRule<Body> rule(body, work, head);
    typename Plan::Slab mixed = {};
    float maxima[2] = {-infinity, -infinity}, sums[2] = {};

    sweep.for_each_run(
        0, body.visible_keys(sweep.held_rows().end(), keys), [&](Index first_key, auto tiles) IMBREX_INLINED {
          typename Plan::Scores scores = {};
          Plan::correlate(scores, sweep.held().first, tiles.first, work.head_size);
          rule.template apply<false>(scores, {first_query, first_key});
          IMBREX_UNROLL
          for (int row = 0; row < 2; ++row) {
            const QuadWalk<Plan::streamed_rows / 8> walk;
            const Counter positions{static_cast<std::uint32_t>((first_query + row_of_sum(2 * row)) * keys + first_key),
                                    1};
            const float fade = Body::absorb(make_row(walk, SumsRow{scores, 2 * row}), maxima[row], sums[row], dropout,
                                            make_row(walk, positions));
            const auto so_far = make_row(QuadWalk<sizeof mixed / sizeof(Sums)>{}, SumsRow{mixed, 2 * row});
            store(so_far = so_far * fade);
          }
          sweep.mix(mixed, scores, tiles.second, work.value_size);
        });

    sweep.write_slab(work.out, mixed, work.value_size, {Body::normaliser(sums[0]), Body::normaliser(sums[1])});
    IMBREX_UNROLL
    for (int row = 0; row < 2; ++row) {
      const Index query = first_query + row_of_sum(2 * row);
      if (query >= work.scores.rows() || sweep.first_column() + column_of_sum(0) > 0) continue;
      const auto statistics = entered(work.scores, work.statistics, {head, 0, query}).template as<float>();
      write(statistics.at(0, 0), maxima[row]);
      write(statistics.at(1, 0), sums[row]);
    }
  }
};

template <class Body>
void attention(const Context& context, const Body& body, const AttentionWork& work) {
  const Sides sides(context, work, {});
  const auto start = [&](const auto& sweep) {
    launch(context, sweep.grid(), AttentionKernel<std::decay_t<decltype(sweep)>, Body>{{}, body, work, sweep});
  };
  const bool is_done = sides.with_wgmma(context, work, [&](auto type, auto size) {
    const auto sweep = GroupSweep<decltype(type), decltype(size)::value, 64>::of(work, sides.queries, sides.keys);
    if (sweep) start(*sweep);
    return sweep.has_value();
  });
  if (is_done) return;
  sides.with_unit([&](auto unit) {
    using Unit = decltype(unit);
    start(Sweep<Unit, 128 / sizeof(typename Unit::Element)>(work, sides.queries, sides.keys, work.value_size));
  });
}

}  // namespace imbrex::tile::cuda
