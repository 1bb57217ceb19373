// The `attention` schedule, forward: a task takes one block of queries past all the keys that it can see.
#pragma once

#include "imbrex/tile/cpu/attention/score_tile.h"

namespace imbrex::tile::cpu {

inline int attention_workers(const Context& context, const AttentionWork& work) {
  return workers_for(context, context.threads.count,
                     work.scores.elements() * (work.head_size + work.value_size + 16) / 8);
}

template <class Body>
class alignas(64) AttentionWorker {
 public:
  AttentionWorker(ScratchCutter& scratch, const Context& context, const Body& body, const AttentionPass& pass,
                  const BlockMask<Body>& mask)
      : body_(body),
        work_(pass.work),
        mask_(mask),
        tile_(scratch, context, body, pass),
        mixed_(scratch.take_rows(tile_queries, work_.value_size)) {}

  // `next` are the queries that are likely to follow, if any.
  IMBREX_FLATTEN void attend(const Head& head, Span queries, Span next) {
    const bool is_new = tile_.start_head(head);
    tile_.start_queries(queries);
    if (is_new) {
      prefetcher_.clear();
      tile_.look_ahead_to_head(prefetcher_, Head(work_, head.number + 1));
    }
    if (tile_.streams_queries()) look_ahead_to(prefetcher_, head, work_.query, next, work_.head_size);
    look_ahead_to(prefetcher_, head, work_.out, queries, work_.value_size);

    const VisibleKeys usual = mask_.keys_of(head, queries);
    // It goes again with more keys, if a query finds no ordinary score among the usual ones.
    for (const VisibleKeys& visible : {usual, usual.with_lowest_float()}) {
      mix_values(visible, queries);
      if (!mask_.lets_lowest_float_count(maxima_, queries.count)) break;
    }

    const Matrix<float> statistics = head.statistics(work_).from(0, queries.first);
    for_each_cursor(0, queries.count, [&](auto at) {
      const Floats sum = load(sums_ + at.column);
      at.store(statistics.at(0, 0), load(maxima_ + at.column));
      at.store(statistics.at(1, 0), sum);
      store(factors_ + at.column, Body::inverse_sum(sum));
    });
    write_mixed(queries.count, head.rows(work_.out).from(queries.first, 0));
  }

 private:
  void write_mixed(Index rows, AnyMatrix to) const {
    write_rows(mixed_, rows, work_.value_size, to, [factors = factors_](Index row) { return factors[row]; });
  }

  void mix_values(const VisibleKeys& visible, Span queries) {
    std::fill_n(maxima_, tile_queries, -infinity);
    std::fill_n(sums_, tile_queries, 0.F);
    clear_rows(mixed_, queries.count, work_.value_size);
    const auto dropout = body_.dropout_of(tile_.head().number);
    const Index end = body_.visible_keys(queries.end(), tile_.head().keys);
    bool has_started = false;
    for (Span keys = visible.next(0, end), next{}; keys.count > 0; keys = next) {
      next = visible.next(keys.end(), end);
      if (tile_.is_large()) tile_.products().look_ahead_to(next, prefetcher_);
      tile_.compute(keys, visible, prefetcher_);
      for (Index lane = 0; lane < queries.count; lane += width) {
        Floats maximum = load(maxima_ + lane), sum = load(sums_ + lane);
        store(factors_ + lane, Body::online_softmax_step(tile_.strip(tile_.scores(), lane), maximum, sum, dropout,
                                                         tile_.positions(lane), ExpBelowMaximum{}));
        store(maxima_ + lane, maximum);
        store(sums_ + lane, sum);
      }
      if (std::exchange(has_started, true)) write_mixed(queries.count, any(mixed_));
      tile_.products().add_to_queries(tile_.part(), tile_.scores(), mixed_, prefetcher_);
    }
  }

  const Body& body_;
  const AttentionWork& work_;
  const BlockMask<Body>& mask_;
  ScoreTile<Body> tile_;
  Matrix<float> mixed_;  // This is the output before it is normalised.
  Prefetcher prefetcher_;
  float maxima_[tile_queries] = {}, sums_[tile_queries] = {}, factors_[tile_queries] = {};
};

template <class Body>
void attention(const Context& context, const Body& body, const AttentionWork& work) {
  const Index heads = work.scores.batch();
  const int count = attention_workers(context, work);
  Temporaries temporaries(context);
  const BlockMask<Body> mask(context, temporaries, work);
  const AttentionPass pass(work, body.scale);
  auto* workers = make_workers<AttentionWorker<Body>>(temporaries, count, context, body, pass, mask);
  const Index wanted = ceil_div(2 * count - 1, heads);
  const Index most_blocks = QueryBlocks(pass.most_queries, wanted).count();
  for_each_task(context, heads * most_blocks, count, [&](Index task, int worker) {
    const Head head(work, task / most_blocks);
    const QueryBlocks blocks(head.queries, wanted);
    // The last queries go first, since under a causal mask they take the longest.
    const Index block = blocks.count() - 1 - task % most_blocks;
    if (block >= 0) workers[worker].attend(head, blocks[block], block > 0 ? blocks[block - 1] : Span{0, 0});
  });
}

}  // namespace imbrex::tile::cpu
