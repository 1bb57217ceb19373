// The `attention` schedule, forward: a block holds some queries, and the keys and values stream past.
#pragma once

#include "imbrex/tile/cuda/hopper/attention.cuh"

namespace imbrex::tile::cuda {

// fp32 weights need the exact exponential.
template <class Plan>
struct ExpOf {
  template <class X>
  IMBREX_DEVICE auto operator()(X x) const {
    if constexpr (std::is_same_v<typename Plan::Tile::Element, float>)
      return exp(x);
    else
      return FastExp()(x);
  }
};

template <class Plan, class Body>
struct AttentionKernel : MainLoopLimits {
  Body body;
  AttentionWork work;
  Plan main_loop;

  IMBREX_DEVICE void operator()() const {
    const Index head = main_loop.head(), first_query = main_loop.warp_row(), keys = work.scores.columns();
    const auto dropout = seeded(body, work.seed).dropout_of(head);
    const ScoreRule<Body, false> rule(body, work, head);
    OnlineSoftmax<Body> softmax(work, head, first_query);
    typename Plan::Slab mixed = {};

    main_loop.for_each_run(0, body.visible_keys(main_loop.held_rows().end(), keys), [&](Index first_key, auto tiles) {
      typename Plan::Scores scores = {};
      Plan::correlate(scores, main_loop.held().first, tiles.first, work.head_size);
      rule.apply(scores, {first_query, first_key});
      scale_rows(mixed, softmax.step(scores, first_key, dropout, ExpOf<Plan>()));
      main_loop.mix(mixed, scores, tiles.second, work.value_size);
    });

    main_loop.write_slab(work.out, mixed, work.value_size, softmax.inverse_sums());
    if (main_loop.first_column() == 0) softmax.write_statistics();
  }
};

template <class Body>
void attention(const Context& context, const Body& body, const AttentionWork& work) {
  const Sides sides(context, work, {});
  if (hopper_attention(context, body, work, sides)) return;
  sides.with_atom([&](auto atom) {
    using Plan = MainLoop<decltype(atom), 128 / sizeof(typename decltype(atom)::Element)>;
    const Plan main_loop(work, sides.queries, sides.keys, work.value_size);
    launch(context, main_loop.grid(), AttentionKernel<Plan, Body>{{}, body, work, main_loop});
  });
}

}  // namespace imbrex::tile::cuda
