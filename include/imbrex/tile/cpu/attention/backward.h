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
class AttentionBackwardTask {
 public:
  enum class Wanted : std::uint8_t { all, of_queries, of_keys };

  static Index floats(const AttentionWork& work) {
    return ScoreTile<Body>::floats(work) +
           tile_queries * (2 * tile_keys + 2 * padded(work.head_size) + 3 * padded(work.value_size));
  }

  AttentionBackwardTask(const Body& body, const AttentionBackwardWork& work, const BlockMask<Body>& mask, Index head,
                        Wanted wanted, float* scratch)
      : body_(body),
        work_(work),
        mask_(mask),
        head_(head),
        of_queries_(wanted != Wanted::of_keys),
        of_keys_(wanted != Wanted::of_queries),
        key_(matrix(work.key)),
        value_(matrix(work.value)),
        dkey_(matrix(work.dkey)),
        dvalue_(matrix(work.dvalue)),
        tile_memory_(scratch) {
    scratch += ScoreTile<Body>::floats(work);
    const auto take = [&](Index rows) { return std::exchange(scratch, scratch + rows * tile_queries); };
    dscores_ = take(tile_keys);
    dquery_t_ = take(padded(work.head_size));
    dout_t_ = take(padded(work.value_size));
    out_t_ = take(padded(work.value_size));
    query_ = {take(padded(work.head_size)), padded(work.head_size), 1};
    dout_ = {take(padded(work.value_size)), padded(work.value_size), 1};
    slopes_ = take(tile_keys);
  }

  // The gradients of some keys and their values. If wanted, also of every query.
  void run_keys(const QueryBlocks& blocks, Span keys) {
    with_scaling([&] { main_loop(blocks, keys); });
  }

  // The gradients of some queries.
  void run_queries(Span queries) {
    with_scaling([&] { run(queries, {0, work_.scores.columns()}); });
  }

 private:
  template <class Pass>
  void with_scaling(Pass pass) {
    for (const float factor : {0x1p48F, 1.F}) {
      unscale_ = 1.F / factor;
      is_finite_ = true;
      pass();
      if (is_finite_) return;
    }
  }

  // Scales results down, and notes whether any overflowed.
  void unscale(Matrix<float> results, Index rows, Index columns) {
    const Floats factor = unscale_;
    Floats overflows = 0.F;
    for (Index row = 0; row < rows; ++row) {
      float* data = results.at(row, 0);
      for_each_cursor(0, columns, [&](auto at) {
        const Floats x = at.load(data);
        overflows = where(abs(x) < infinity, overflows, Floats(1.F));
        at.store(data, x * factor);
      });
    }
    is_finite_ &= fold_lanes(SumFold{}, overflows) == 0;
  }

  void main_loop(const QueryBlocks& blocks, Span keys) {
    cleared_ = keys.first;
    for (Index block = 0; block < blocks.count(); ++block) {
      const bool last = block + 1 == blocks.count();
      const Index next_head = last ? head_ + 1 : head_;
      const Span next = blocks[last ? 0 : block + 1];
      prefetcher_.clear();
      look_ahead_to_block(next_head, mask_.keys_of(next_head, next).next(keys.first, keys.end()));
      look_ahead_to_queries(next_head, next);
      run(blocks[block], keys);
    }
    clear_up_to(keys.end());
    unscale(dkey_.from(keys.first, 0), keys.count, work_.head_size);
    unscale(dvalue_.from(keys.first, 0), keys.count, work_.value_size);
  }

  IMBREX_FLATTEN void run(Span queries, Span keys) {
    const Index end = std::min(keys.end(), body_.visible_keys(queries.end(), work_.scores.columns()));
    VisibleKeys visible = mask_.keys_of(head_, queries);
    if (!of_queries_ && visible.with_lowest_float().next(keys.first, end).count == 0) return;
    ScoreTile<Body> tile(body_, work_, head_, queries, tile_memory_);
    prepare(tile, queries);
    if (mask_.lets_lowest_float_count(maxima_, queries.count)) visible = visible.with_lowest_float();
    for (Span block = visible.next(keys.first, end), next{}; block.count > 0; block = next) {
      next = visible.next(block.end(), end);
      look_ahead_to_block(head_, next);
      tile.compute(block, visible, prefetcher_, slopes_);
      differentiate(tile, queries, block);
    }
    if (!of_queries_) return;
    if (!dquery_started_) std::fill_n(dquery_t_, work_.head_size * tile_queries, 0.F);
    tile.for_each_vector(dquery_t_, work_.head_size, [&](Floats x, Index /*lane*/) { return x * body_.scale; });
    unscale({dquery_t_, tile_queries, 1}, work_.head_size, queries.count);
    tile.unstage_transposed(dquery_t_, work_.head_size, work_.dquery);
  }

  static Index padded(Index size) { return round_up(size, line_floats); }
  Matrix<float> matrix(const View& view) const { return view.matrix<float>(work_.scores, head_); }

  void look_ahead_to_queries(Index head, Span queries) {
    look_ahead_to(prefetcher_, work_, work_.dquery, head, queries, of_queries_ ? work_.head_size : 0);
    look_ahead_to(prefetcher_, work_, work_.query, head, queries, work_.head_size);
    look_ahead_to(prefetcher_, work_, work_.out, head, queries, work_.value_size);
    look_ahead_to(prefetcher_, work_, work_.dout, head, queries, work_.value_size);
  }

  void look_ahead_to_block(Index head, Span keys) {
    look_ahead_to(prefetcher_, work_, work_.dkey, head, keys, of_keys_ ? work_.head_size : 0);
    look_ahead_to(prefetcher_, work_, work_.dvalue, head, keys, of_keys_ ? work_.value_size : 0);
    look_ahead_to_keys(prefetcher_, work_, head, keys);
  }

  // Just before their first use, when they have been fetched.
  void clear_up_to(Index end) {
    for (; cleared_ < end; ++cleared_) {
      for_each_cursor(0, work_.head_size, [&](auto at) { at.store(dkey_.at(cleared_, 0), 0.F); });
      for_each_cursor(0, work_.value_size, [&](auto at) { at.store(dvalue_.at(cleared_, 0), 0.F); });
    }
  }

  void prepare(const ScoreTile<Body>& tile, Span queries) {
    tile.stage_transposed(work_.dout, work_.value_size, dout_t_);
    tile.stage_transposed(work_.out, work_.value_size, out_t_);
    const Matrix<const float> statistics = matrix(work_.statistics).from(0, queries.first);
    stage(statistics, 1, queries.count, maxima_, 0);
    stage(statistics.from(1, 0), 1, queries.count, sums_, 0);
    for (Index lane = 0; lane < tile.lanes(); lane += width) {
      // The micro-kernel's own chain, so that a query with one key gets a gradient of exactly zero.
      Floats dot = 0.F;
      for (Index at = lane; at < work_.value_size * tile_queries; at += tile_queries)
        dot = fma(load(out_t_ + at), load(dout_t_ + at), dot);
      store(out_dot_dout_ + lane, dot);
    }
    dquery_started_ = false;
    if (!of_keys_) return;
    stage<float>(matrix(work_.dout).from(queries.first, 0), queries.count, work_.value_size, dout_.data,
                 dout_.row_stride);
    stage<float>(matrix(work_.query).from(queries.first, 0), queries.count, work_.head_size, query_.data,
                 query_.row_stride);
    for (Index row = 0; row < queries.count; ++row) {
      for (Index column = 0; column < work_.head_size; column += width)
        store(query_.at(row, column), load(query_.at(row, column)) * body_.scale);
    }
  }

  void differentiate(const ScoreTile<Body>& tile, Span queries, Span keys) {
    const Matrix<float> weights{tile.scores(), tile_queries, 1}, dscores{dscores_, tile_queries, 1},
        dquery{dquery_t_, tile_queries, 1};
    const Matrix<float> dkey = dkey_.from(keys.first, 0), dvalue = dvalue_.from(keys.first, 0);
    const Index head_size = work_.head_size, value_size = work_.value_size;
    multiply_with_tile({value_.from(keys.first, 0), {dout_t_, tile_queries, 1}, dscores, value_size}, keys.count,
                       tile.lanes(), prefetcher_);
    const auto dropout = body_.dropout_of(head_);
    for (Index lane = 0; lane < tile.lanes(); lane += width) {
      Body::differentiate(tile.strip(weights.data, lane), tile.strip(dscores_, lane), load(maxima_ + lane),
                          load(sums_ + lane) * unscale_, load(out_dot_dout_ + lane), dropout, tile.positions(lane));
      if (body_.modifier.run == nullptr) continue;
      const auto gradients = tile.strip(dscores_, lane);
      store(gradients = Body::through_slope(gradients, tile.strip(slopes_, lane)));
    }
    if (of_keys_) {
      clear_up_to(keys.end());
      multiply<Known<tile_queries, 1, 0>>({weights, dout_, dvalue, queries.count, dvalue}, keys.count, value_size,
                                          prefetcher_);
      multiply<Known<tile_queries, 1, 0>>({dscores, query_, dkey, queries.count, dkey}, keys.count, head_size,
                                          prefetcher_);
    }
    if (!of_queries_) return;
    multiply_with_tile({key_.from(keys.first, 0).transposed(), dscores, dquery, keys.count,
                        std::exchange(dquery_started_, true) ? dquery : Matrix<float>{}},
                       head_size, tile.lanes(), prefetcher_);
    if (work_.dmask.data != nullptr) {
      unscale(dscores, keys.count, queries.count);
      unstage(dscores_, tile_queries, keys.count, queries.count,
              matrix(work_.dmask).from(queries.first, keys.first).transposed());
    }
  }

  const Body& body_;
  const AttentionBackwardWork& work_;
  const BlockMask<Body>& mask_;
  Index head_;
  bool of_queries_, of_keys_, dquery_started_ = false, is_finite_ = true;
  float unscale_ = 1;
  Index cleared_ = 0;
  Prefetcher prefetcher_;
  Matrix<const float> key_, value_;
  Matrix<float> dkey_, dvalue_, query_, dout_;
  float *tile_memory_, *dscores_, *slopes_, *dquery_t_, *dout_t_, *out_t_;  // _t: transposed
  float maxima_[tile_queries] = {}, sums_[tile_queries] = {}, out_dot_dout_[tile_queries] = {};
};

// The rows of `dkey` and `dvalue` are adjacent elements.
template <class Body>
void attention_backward(const Context& context, const Body& body, const AttentionBackwardWork& work) {
  using Task = AttentionBackwardTask<Body>;
  using Wanted = typename Task::Wanted;
  const Index heads = work.scores.batch(), keys = work.scores.columns();
  const int workers = attention_workers(context, work);
  const QueryBlocks blocks(work.scores.rows());  // these fix the order of the sums over queries
  Temporaries temporaries(context);
  const WorkerScratch scratch(temporaries, workers, Task::floats(work));
  const BlockMask<Body> mask(context, temporaries, work);
  const auto stream_queries = [&](Index head, Wanted wanted, Span some_keys, int worker) {
    Task(body, work, mask, head, wanted, scratch[worker]).run_keys(blocks, some_keys);
  };

  constexpr Index one_pass_products = 5, two_pass_products = 7;
  if (ceil_div(heads, workers) * workers * one_pass_products <= heads * two_pass_products) {
    for_each_task(context, heads, workers,
                  [&](Index head, int worker) { stream_queries(head, Wanted::all, {0, keys}, worker); });
    return;
  }
  const Index parts = ceil_div(Index{2} * workers, heads);
  const QueryBlocks query_parts(work.scores.rows(), parts);
  const Index part_keys = round_up(ceil_div(std::max<Index>(keys, 1), parts), Index{2} * micro_rows),
              key_parts = ceil_div(keys, part_keys);
  const Index per_head = key_parts + query_parts.count();
  for_each_task(context, heads * per_head, workers, [&](Index number, int worker) {
    const Index head = number / per_head, part = number % per_head;
    if (part < key_parts) {
      stream_queries(head, Wanted::of_keys, {part * part_keys, std::min(part_keys, keys - part * part_keys)}, worker);
    } else {
      Task(body, work, mask, head, Wanted::of_queries, scratch[worker]).run_queries(query_parts[per_head - 1 - part]);
    }
  });
}

}  // namespace imbrex::tile::cpu
