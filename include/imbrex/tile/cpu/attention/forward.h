// The `attention` schedule, forward: a task takes one block of queries past all the keys that it can see.
#pragma once

#include "imbrex/tile/cpu/attention/score_tile.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

inline int attention_workers(const Context& context, const AttentionWork& work) {
  return workers_for(context, context.threads.count,
                     work.scores.elements() * (work.head_size + work.value_size + 16) / 8);
}

inline void look_ahead_to_keys(Prefetcher& prefetcher, const AttentionWork& work, Index head, Span keys) {
  look_ahead_to(prefetcher, work, work.value, head, keys, work.value_size);
  look_ahead_to(prefetcher, work, work.key, head, keys, work.head_size);
}

template <class Body>
IMBREX_FLATTEN void attend(const Body& body, const AttentionWork& work, const BlockMask<Body>& mask, Index head,
                           Span queries, float* scratch, Prefetcher& prefetcher) {
  float* mixed = scratch + ScoreTile<Body>::floats(work);  // the output, transposed and not yet normalised
  ScoreTile<Body> tile(body, work, head, queries, scratch);

  const Matrix<const float> value = work.value.matrix<const float>(work.scores, head);
  const auto dropout = body.dropout_of(head);
  float maxima[tile_queries], sums[tile_queries], factors[tile_queries];
  const auto rescale = [&](Floats x, Index lane) { return x * load(factors + lane); };

  const Matrix<float> out{mixed, tile_queries, 1};
  const Index end = tile.visible_keys();
  const VisibleKeys usual = mask.keys_of(head, queries);
  // Again with more keys, if a query finds no ordinary score among the usual ones.
  for (const VisibleKeys& visible : {usual, usual.with_lowest_float()}) {
    std::fill_n(maxima, tile_queries, -infinity);
    std::fill_n(sums, tile_queries, 0.F);
    bool started = false;
    for (Span keys = visible.next(0, end), next{}; keys.count > 0; keys = next) {
      next = visible.next(keys.end(), end);
      look_ahead_to_keys(prefetcher, work, head, next);
      tile.compute(keys, visible, prefetcher);
      for (Index lane = 0; lane < tile.lanes(); lane += width) {
        Floats maximum = load(maxima + lane), sum = load(sums + lane);
        store(factors + lane,
              Body::online_softmax_step(tile.strip(tile.scores(), lane), maximum, sum, dropout, tile.positions(lane)));
        store(maxima + lane, maximum);
        store(sums + lane, sum);
      }
      if (started) tile.for_each_vector(mixed, work.value_size, rescale);
      multiply_with_tile({value.from(keys.first, 0).transposed(),
                          {tile.scores(), tile_queries, 1},
                          out,
                          keys.count,
                          started ? out : Matrix<float>{}},
                         work.value_size, tile.lanes(), prefetcher);
      started = true;
    }
    if (!started) std::fill_n(mixed, work.value_size * tile_queries, 0.F);
    if (!mask.lets_lowest_float_count(maxima, queries.count)) break;
  }

  const Matrix<float> statistics = work.statistics.matrix<float>(work.scores, head).from(0, queries.first);
  std::copy_n(maxima, queries.count, statistics.at(0, 0));
  std::copy_n(sums, queries.count, statistics.at(1, 0));
  for (Index lane = 0; lane < tile.lanes(); lane += width) store(factors + lane, Body::inverse_sum(load(sums + lane)));
  tile.for_each_vector(mixed, work.value_size, rescale);
  tile.unstage_transposed(mixed, work.value_size, work.out);
}

template <class Body>
void attention(const Context& context, const Body& body, const AttentionWork& work) {
  const Index heads = work.scores.batch();
  const int workers = attention_workers(context, work);
  const QueryBlocks blocks(work.scores.rows(), ceil_div(2 * workers - 1, heads));
  Temporaries temporaries(context);
  const WorkerScratch scratch(temporaries, workers, ScoreTile<Body>::floats(work) + work.value_size * tile_queries);
  const BlockMask<Body> mask(context, temporaries, work);
  // Last queries first: under a causal mask they take the longest.
  const auto queries_of = [&](Index task) { return blocks[blocks.count() - 1 - task % blocks.count()]; };
  for_each_task(context, heads * blocks.count(), workers, [&](Index task, int worker) {
    const Index head = task / blocks.count(), next_head = (task + 1) / blocks.count();
    Prefetcher prefetcher;
    look_ahead_to_keys(prefetcher, work, next_head,
                       mask.keys_of(next_head, queries_of(task + 1)).next(0, work.scores.columns()));
    look_ahead_to(prefetcher, work, work.query, next_head, queries_of(task + 1), work.head_size);
    look_ahead_to(prefetcher, work, work.out, head, queries_of(task), work.value_size);
    attend(body, work, mask, head, queries_of(task), scratch[worker], prefetcher);
  });
}

}  // namespace imbrex::tile::cpu
