// The `attention` schedule, backward: one main loop holds the queries and another the keys. Each computes the scores
// again, which costs two more products than atomics would, and gives the same bits every time.
#pragma once

#include "imbrex/tile/cuda/attention.cuh"
#include "imbrex/tile/cuda/hopper/attention_backward.cuh"

namespace imbrex::tile::cuda {

struct QueryTotals {
  float maximum, sum, out_dot_dout;
};

template <class Plan, class Body>
struct BackwardKernel : MainLoopLimits {
  using Scores = typename Plan::Scores;
  static constexpr unsigned tiles_of_scores = Plan::streamed_rows / 8;

  Body body;
  AttentionBackwardWork work;
  Plan main_loop;
  float* out_dot_douts;  // by head and query, from the first main loop to the second

  IMBREX_DEVICE Matrix<const float> statistics() const {
    return entered(work.scores, work.statistics, {main_loop.head(), 0, 0}).template as<const float>();
  }

  IMBREX_DEVICE void correlate(Scores& scores, Scores& gradients, Pair<typename Plan::Tile> streamed) const {
    Plan::correlate(scores, main_loop.held().first, streamed.first, work.head_size);
    Plan::correlate(gradients, main_loop.held().second, streamed.second, work.value_size);
  }

  template <class Dropout>
  IMBREX_DEVICE void differentiate(float& score, float& gradient, float slope, QueryTotals totals, Dropout dropout,
                                   Index query, Index key) const {
    const Counter position = dropout_position(work, query, key);
    Body::differentiate(make_row(OneScore{}, &score), make_row(OneScore{}, &gradient), totals.maximum, totals.sum,
                        totals.out_dot_dout, dropout, make_row(OneScore{}, position), ExpOf<Plan>());
    if (Body::modifies) gradient = Body::through_slope(gradient, slope);
  }
};

template <class Plan, class Body>
struct QueryGradientKernel : BackwardKernel<Plan, Body> {
  using Base = BackwardKernel<Plan, Body>;
  using Base::body;
  using Base::main_loop;
  using Base::work;

  IMBREX_DEVICE void operator()() const {
    const Index head = main_loop.head(), first_query = main_loop.warp_row(), keys = work.scores.columns();
    const auto dropout = seeded(body, work.seed).dropout_of(head);
    const ScoreRule<Body, false> rule(body, work, head);
    const QueryTotals totals[2] = {totals_of(first_query + row_of_sum(0)), totals_of(first_query + row_of_sum(2))};
    const auto dmask = entered(work.scores, work.dmask, {head, 0, 0});
    typename Plan::Slab dquery = {};

    main_loop.for_each_run(0, body.visible_keys(main_loop.held_rows().end(), keys), [&](Index first_key, auto tiles) {
      typename Base::Scores scores = {}, gradients = {}, slopes = {};
      this->correlate(scores, gradients, tiles);
      rule.apply(scores, {first_query, first_key}, slopes);
      IMBREX_UNROLL
      for (unsigned j = 0; j < Base::tiles_of_scores; ++j) {
        IMBREX_UNROLL
        for (int i = 0; i < 4; ++i) {
          const Index query = first_query + row_of_sum(i), key = first_key + (8 * j + column_of_sum(i));
          this->differentiate(scores[j].at[i], gradients[j].at[i], slopes[j].at[i], totals[i / 2], dropout, query, key);
          if (dmask.data != nullptr && main_loop.first_column() == 0 && query < work.scores.rows() && key < keys)
            write_element(dmask.data, dmask.format, query * dmask.row_stride + key, gradients[j].at[i]);
        }
      }
      main_loop.mix(dquery, gradients, tiles.first, work.head_size);
    });
    main_loop.write_slab(work.dquery, dquery, work.head_size, {body.scale, body.scale});
  }

  IMBREX_DEVICE QueryTotals totals_of(Index query) const {
    const bool is_inside = query < work.scores.rows();
    const Place place{main_loop.head(), query, 0};
    const AnyMatrix out = entered(work.scores, work.out, place), dout = entered(work.scores, work.dout, place);
    float dot = 0;
    IMBREX_NO_UNROLL
    for (Index column = lane_number() % 4; is_inside && column < work.value_size; column += 4) {
      dot = tile::fma(read_element(out.data, out.format, column * out.column_stride),
                      read_element(dout.data, dout.format, column * dout.column_stride), dot);
    }
    dot = fold_lanes<4>(SumFold{}, dot);
    if (!is_inside) return {};
    if (main_loop.first_column() + column_of_sum(0) == 0)
      write(this->out_dot_douts + place.entry * work.scores.rows() + query, dot);
    return {read(this->statistics().at(0, query)), read(this->statistics().at(1, query)), dot};
  }
};

// Its scores are transposed: a row is a key.
template <class Plan, class Body>
struct KeyGradientKernel : BackwardKernel<Plan, Body> {
  using Base = BackwardKernel<Plan, Body>;
  using Base::body;
  using Base::main_loop;
  using Base::work;

  IMBREX_DEVICE void operator()() const {
    const Index head = main_loop.head(), first_key = main_loop.warp_row(), queries = work.scores.rows();
    const auto dropout = seeded(body, work.seed).dropout_of(head);
    const ScoreRule<Body, true> rule(body, work, head);
    const Matrix<const float> statistics = this->statistics();
    const float* dots = this->out_dot_douts + head * queries;
    typename Plan::Slab dkey = {}, dvalue = {};

    main_loop.for_each_run(body.causal ? main_loop.held_rows().first : 0, queries, [&](Index first_query, auto tiles) {
      typename Base::Scores scores = {}, gradients = {}, slopes = {};
      this->correlate(scores, gradients, tiles);
      rule.apply(scores, {first_query, first_key}, slopes);
      IMBREX_UNROLL
      for (unsigned column = 0; column < 2 * Base::tiles_of_scores; ++column) {
        const unsigned j = column / 2;
        const int first = static_cast<int>(column % 2);
        const Index query = first_query + (8 * j + column_of_sum(first));
        QueryTotals totals{};
        if (query < queries)
          totals = {read(statistics.at(0, query)), read(statistics.at(1, query)), read(dots + query)};
        IMBREX_UNROLL
        for (int i = first; i < 4; i += 2)
          this->differentiate(scores[j].at[i], gradients[j].at[i], slopes[j].at[i], totals, dropout, query,
                              first_key + row_of_sum(i));
      }
      main_loop.mix(dvalue, scores, tiles.second, work.value_size);
      main_loop.mix(dkey, gradients, tiles.first, work.head_size);
    });
    main_loop.write_slab(work.dvalue, dvalue, work.value_size, {1.F, 1.F});
    main_loop.write_slab(work.dkey, dkey, work.head_size, {body.scale, body.scale});
  }
};

template <class Body>
void attention_backward(const Context& context, const Body& body, const AttentionBackwardWork& work) {
  const Sides sides(context, work, work.dout);
  if (hopper_attention_backward(context, body, work, sides)) return;
  Temporaries temporaries(context);
  auto* dots = temporaries.take<float>(work.scores.batch() * work.scores.rows());
  sides.with_atom([&](auto atom) {
    using Plan = MainLoop<decltype(atom), 64 / sizeof(typename decltype(atom)::Element)>;
    const Plan of_queries(work, sides.queries, sides.keys, work.head_size);
    launch(context, of_queries.grid(), QueryGradientKernel<Plan, Body>{{{}, body, work, of_queries, dots}});
    if (sides.keys.length == 0) return;
    const Plan of_keys(work, sides.keys, sides.queries, std::max(work.head_size, work.value_size));
    launch(context, of_keys.grid(), KeyGradientKernel<Plan, Body>{{{}, body, work, of_keys, dots}});
  });
}

}  // namespace imbrex::tile::cuda
