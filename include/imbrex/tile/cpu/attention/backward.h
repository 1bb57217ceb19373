// The `attention` schedule, backward. It computes the scores again, a tile at a time.
//
// With many heads, a task makes all the gradients of one head in one pass. With few, tasks take either
// some queries or some keys, at the price of two more products. Both ways add in the same order.
//
// A peaked softmax has probabilities down to 2^-125, and their products with gradients would be subnormal, which takes
// Intel's cores a hundred times as long. So, as in loss scaling, a task scales the probabilities up by a power of two
// and its results down again. If they overflow, it starts again unscaled.
#pragma once

#include "imbrex/tile/cpu/attention/forward.h"

namespace imbrex::tile::cpu {

template <class Body>
class alignas(64) AttentionBackwardWorker {
 public:
  AttentionBackwardWorker(ScratchCutter& scratch, const Context& context, const Body& body,
                          const AttentionBackwardWork& work, const AttentionPass& pass, const BlockMask<Body>& mask)
      : body_(body),
        work_(work),
        mask_(mask),
        tile_(scratch, context, body, pass),
        dkey_(scratch, pass.most_keys, work.dkey, work.head_size),
        dvalue_(scratch, pass.most_keys, work.dvalue, work.value_size),
        dquery_(scratch.take_rows(tile_queries, work.head_size)),
        dscores_(scratch.take(floats_in_tile)),
        slopes_(scratch.take(body.modifier.run == nullptr ? 0 : floats_in_tile)) {}

  // Writes the gradients of some keys and their values, and if wanted those of every query.
  void run_keys(const Head& head, Span keys, bool also_of_queries) {
    of_keys_ = true, of_queries_ = also_of_queries;
    tile_.start_head(head);
    if (also_of_queries) look_ahead_to_head();
    const QueryBlocks blocks(head.queries);  // These fix the order of the sums over queries.
    with_scaling([&] {
      dkey_.start(head, keys);
      dvalue_.start(head, keys);
      for (Index block = 0; block < blocks.count(); ++block) run(blocks[block], blocks[block + 1], keys);
      is_finite_ &= dkey_.finish(keys, unscale_ * body_.scale);
      is_finite_ &= dvalue_.finish(keys, unscale_);
    });
  }

  // Writes the gradients of some queries.
  void run_queries(const Head& head, Span queries) {
    of_keys_ = false, of_queries_ = true;
    tile_.start_head(head);
    with_scaling([&] { run(queries, {0, 0}, {0, head.keys}); });
  }

 private:
  // Sums the gradient of a head's keys or values. A large one is summed in its place, if that holds floats.
  struct KeySums {
    KeySums(ScratchCutter& scratch, Index keys, const View& view, Index size) : view(view), size(size) {
      is_in_place = has_whole_vectors(view, size) && !is_small_head(keys, size);
      sums = scratch.take_rows(is_in_place ? 0 : keys, size);
    }

    void start(const Head& head, Span keys) {
      result = head.rows(view);
      if (is_in_place) sums = result.as<float>();
      clear_rows(sums.from(keys.first, 0), keys.count, size);
    }

    bool finish(Span keys, float factor) const {
      return write_scaled(sums.from(keys.first, 0), keys.count, size, result.from(keys.first, 0), factor);
    }

    const View& view;
    Index size;
    bool is_in_place;
    Matrix<float> sums;
    AnyMatrix result;
  };

  static bool write_scaled(Matrix<float> sums, Index rows, Index size, AnyMatrix to, float factor) {
    return write_rows(sums, rows, size, to, [factor](Index /*row*/) { return factor; });
  }

  template <class Pass>
  void with_scaling(Pass pass) {
    for (const float factor : {0x1p48F, 1.F}) {
      unscale_ = 1.F / factor;
      is_finite_ = true;
      pass();
      if (is_finite_) return;
    }
  }

  [[gnu::noinline]] IMBREX_FLATTEN void run(Span queries, Span next_queries, Span keys) {
    const Head& head = tile_.head();
    const Index end = std::min(keys.end(), body_.visible_keys(queries.end(), head.keys));
    VisibleKeys visible = mask_.keys_of(head, queries);
    if (!of_queries_ && visible.with_lowest_float().next(keys.first, end).count == 0) return;
    tile_.start_queries(queries, out_dot_dout_);
    look_ahead_to_queries(queries, next_queries);
    const Matrix<const float> statistics = head.statistics(work_).from(0, queries.first);
    stage(statistics, 1, queries.count, maxima_, 0);
    stage(statistics.from(1, 0), 1, queries.count, sums_, 0);
    if (mask_.lets_lowest_float_count(maxima_, queries.count)) visible = visible.with_lowest_float();
    if (of_queries_) clear_rows(dquery_, queries.count, work_.head_size);
    for (Span block = visible.next(keys.first, end), next{}; block.count > 0; block = next) {
      next = visible.next(block.end(), end);
      if (tile_.is_large()) look_ahead_to_keys(next.count > 0 ? next : visible.next(keys.first, end));
      tile_.compute(block, visible, prefetcher_, slopes_);
      differentiate(tile_.part());
    }
    if (!of_queries_) return;
    is_finite_ &= write_scaled(dquery_, queries.count, work_.head_size, head.rows(work_.dquery).from(queries.first, 0),
                               unscale_ * body_.scale);
  }

  void look_ahead_to_head() {
    const Head &head = tile_.head(), next = Head(work_, head.number + 1);
    prefetcher_.clear();
    look_ahead_to(prefetcher_, head, work_.dkey, {0, head.keys}, work_.head_size);
    look_ahead_to(prefetcher_, head, work_.dvalue, {0, head.keys}, work_.value_size);
    look_ahead_to(prefetcher_, next, work_.out, {0, std::min(tile_queries, next.queries)}, work_.value_size);
    look_ahead_to(prefetcher_, next, work_.dout, {0, next.queries}, work_.value_size);
    tile_.look_ahead_to_head(prefetcher_, next);
  }

  void look_ahead_to_queries(Span queries, Span next) {
    const Head& head = tile_.head();
    if (tile_.is_large()) look_ahead_to(prefetcher_, head, work_.dout, next, work_.value_size);
    if (tile_.streams_queries()) look_ahead_to(prefetcher_, head, work_.query, next, work_.head_size);
    look_ahead_to(prefetcher_, head, work_.out, next, work_.value_size);
    if (of_queries_) look_ahead_to(prefetcher_, head, work_.dquery, queries, work_.head_size);
  }

  void look_ahead_to_keys(Span keys) {
    if (of_keys_) {
      for (const KeySums* each : {&dkey_, &dvalue_})
        prefetcher_.add(any(each->sums.from(keys.first, 0)), keys.count, each->size);
    }
    tile_.products().look_ahead_to(keys, prefetcher_);
  }

  void differentiate(const Staircase& part) {
    AttentionProducts& products = tile_.products();
    products.compute_weight_gradients(part, dscores_, prefetcher_);
    const auto dropout = body_.dropout_of(tile_.head().number);
    for (Index lane = 0; lane < part.queries.count; lane += width) {
      const auto gradients = tile_.strip(dscores_, lane);
      Body::differentiate(tile_.strip(tile_.scores(), lane), gradients, load(maxima_ + lane),
                          load(sums_ + lane) * unscale_, load(out_dot_dout_ + lane), dropout, tile_.positions(lane),
                          ExpBelowMaximum{});
      if (body_.modifier.run != nullptr) store(gradients = Body::through_slope(gradients, tile_.strip(slopes_, lane)));
    }
    if (of_keys_) {
      products.add_to_keys(part, tile_.scores(), dscores_, dvalue_.sums.from(part.keys.first, 0),
                           dkey_.sums.from(part.keys.first, 0), prefetcher_);
    }
    if (!of_queries_) return;
    products.add_to_queries(part, dscores_, dquery_, prefetcher_);
    if (work_.dmask.data == nullptr) return;
    const Matrix<float> dmask = tile_.head().template by_scores<float>(work_.dmask);
    part.for_each_run_of_queries([&](Span lanes, Index keys) {
      is_finite_ &=
          write_scaled({dscores_ + lanes.first, tile_stride, 1}, keys, lanes.count,
                       any(dmask.from(part.queries.first + lanes.first, part.keys.first).transposed()), unscale_);
    });
  }

  const Body& body_;
  const AttentionBackwardWork& work_;
  const BlockMask<Body>& mask_;
  ScoreTile<Body> tile_;
  KeySums dkey_, dvalue_;
  Matrix<float> dquery_;
  float *dscores_, *slopes_;
  bool of_queries_ = true, of_keys_ = true, is_finite_ = true;
  float unscale_ = 1;
  Prefetcher prefetcher_;
  float maxima_[tile_queries] = {}, sums_[tile_queries] = {}, out_dot_dout_[tile_queries] = {};
};

template <class Body>
void attention_backward(const Context& context, const Body& body, const AttentionBackwardWork& work) {
  const Index heads = work.scores.batch();
  const int count = attention_workers(context, work);
  Temporaries temporaries(context);
  const BlockMask<Body> mask(context, temporaries, work);
  const AttentionPass pass(work, body.scale, &work.dout);
  auto* workers = make_workers<AttentionBackwardWorker<Body>>(temporaries, count, context, body, work, pass, mask);

  // The heads that are left after whole rounds take two passes, if one would leave too many workers idle.
  constexpr Index one_pass_products = 5, two_pass_products = 7;
  const Index left = heads % count, split = left * two_pass_products < count * one_pass_products ? left : 0;
  for_each_task(context, heads - split, heads > split ? count : 1, [&](Index number, int worker) {
    if (const Head head(work, number); head.queries > 0) workers[worker].run_keys(head, {0, head.keys}, true);
  });
  if (split == 0) return;

  const Index parts = ceil_div(Index{2} * count, split);
  const Index query_parts = QueryBlocks(pass.most_queries, parts).count();
  for_each_task(context, split * (parts + query_parts), count, [&](Index number, int worker) {
    const Head head(work, heads - split + number / (parts + query_parts));
    const Index part = number % (parts + query_parts);
    if (part < parts) {
      const Index part_keys = round_up(ceil_div(head.keys, parts), Index{2} * micro_rows);
      const Span keys = intersection({part * part_keys, part_keys}, {0, head.keys});
      if (keys.count > 0) workers[worker].run_keys(head, keys, false);
    } else if (const Span queries = QueryBlocks(head.queries, parts)[parts + query_parts - 1 - part];
               queries.count > 0) {
      workers[worker].run_queries(head, queries);
    }
  });
}

}  // namespace imbrex::tile::cpu
