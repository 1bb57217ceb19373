// Computes the masked scores of one head, a tile at a time.
//
// Scores are held transposed, with one query to a lane, so a softmax needs no operation across lanes.
#pragma once

#include "imbrex/tile/cpu/attention/block_mask.h"
#include "imbrex/tile/cpu/attention/float_products.h"
#include "imbrex/tile/cpu/attention/pair_products.h"
#include "imbrex/tile/cpu/attention/score_function.h"

namespace imbrex::tile::cpu {

template <class Plain>
struct WithModifier : Plain {
  ScoreFunction modifier;  // It may be absent.
};

inline void look_ahead_to(Prefetcher& prefetcher, const Head& head, const View& view, Span rows, Index size) {
  if (rows.count > 0) prefetcher.add(head.rows(view).from(rows.first, 0), rows.count, size);
}

template <class Body>
class ScoreTile {
 public:
  // A modifier may make any change to a score, so its errors have no bound, and it gets no pairs.
  ScoreTile(ScratchCutter& scratch, const Context& context, const Body& body, const AttentionPass& pass)
      : body_(body),
        work_(pass.work),
        floats_(scratch, pass),
        pairs_(scratch, pass, body.modifier.run == nullptr ? pair_kernels_for(context, pass.work) : nullptr),
        scores_(scratch.take(floats_in_tile)),
        bias_(scratch.take(work_.mask_kind == MaskKind::none ? 0 : floats_in_tile)) {}

  // The head has tokens. Returns false if it is the same as before, so that all that was prepared for it still holds.
  bool start_head(const Head& head) {
    if (head.number == head_.number) return false;
    head_ = head;
    is_in_pairs_ = pairs_.start_head(head);
    if (!is_in_pairs_) floats_.start_head(head);
    return true;
  }

  void start_queries(Span queries, float* out_dot_dout = nullptr) {
    part_.queries = queries;
    products().start_queries(head_, queries, out_dot_dout);
  }

  AttentionProducts& products() { return is_in_pairs_ ? static_cast<AttentionProducts&>(pairs_) : floats_; }
  const Head& head() const { return head_; }
  const Staircase& part() const { return part_; }
  float* scores() const { return scores_; }

  // Says whether the head's keys leave L2 between one block of queries and the next.
  bool is_large() const { return !is_small_head(head_.keys, work_.head_size + work_.value_size); }

  // Asks for the next head's keys, values and queries. A large head's get no nearer than the last cache.
  void look_ahead_to_head(Prefetcher& prefetcher, const Head& next) const {
    if (next.queries == 0) return;
    look_ahead_to(prefetcher, next, work_.query, {0, next.queries}, work_.head_size);
    if (next.rows(work_.key).data == head_.rows(work_.key).data) return;
    look_ahead_to(prefetcher, next, work_.value, {0, next.keys}, work_.value_size);
    look_ahead_to(prefetcher, next, work_.key, {0, next.keys}, work_.head_size);
  }

  // Says whether each block of queries is still to be read from memory when its turn comes.
  bool streams_queries() const { return is_large() && !is_in_pairs_; }

  // A backward pass also wants the modifier's `slopes`.
  void compute(Span keys, const VisibleKeys& visible, Prefetcher& prefetcher, float* slopes = nullptr) {
    const Span queries = part_.queries;
    part_.keys = keys = is_in_pairs_ ? span_between(keys.first / 2 * 2, keys.end()) : keys;
    const auto group_of = [&](Index lane) { return (queries.first % group_queries + lane) / group_queries; };
    for (Index lane = 0, height = 0; lane < queries.count; lane += width) {
      const Index end = body_.visible_keys(round_up(queries.first + lane + 1, group_queries), keys.end());
      height = std::max(height, std::min(end, visible.end_for(group_of(lane), keys)) - keys.first);
      part_.heights[lane / width] = height;
    }
    products().compute_scores(part_, scores_, prefetcher);
    for (Index lane = 0; lane < queries.count; lane += width) {
      const Span own{keys.first, part_.height(lane)}, unmasked = visible.unmasked(group_of(lane), own);
      if (const ScoreFunction& modifier = body_.modifier; modifier.run != nullptr) {
        modifier.run(modifier.body, {scores_ + lane,
                                     slopes == nullptr ? nullptr : slopes + lane,
                                     tile_stride,
                                     head_.number % work_.heads,
                                     {queries.first + lane, width},
                                     own});
      }
      add_mask(lane, span_between(own.first, unmasked.first));
      add_mask(lane, span_between(unmasked.end(), own.end()));
      const Index first_hidden = std::max(own.first, body_.visible_keys(queries.first + lane + 1, own.end()));
      if (const Span rest = span_between(first_hidden, own.end()); rest.count > 0)
        body_.causal_mask(rows_of(rest, lane), query_numbers(lane), counter(rest.first, rest.count));
    }
  }

  auto strip(float* tile, Index lane) const { return make_row(StripWalk{part_.height(lane)}, tile + lane); }

  // Returns each score's position in its head's padded matrix.
  auto positions(Index lane) const {
    const auto first_token = static_cast<std::uint32_t>(head_.first_token);
    const Bits rows = (query_numbers(lane) + first_token) * static_cast<std::uint32_t>(work_.scores.columns());
    return counter(rows + first_token + static_cast<std::uint32_t>(part_.keys.first), part_.height(lane));
  }

 private:
  Bits query_numbers(Index lane) const {
    return Bits::lane_numbers() + static_cast<std::uint32_t>(part_.queries.first + lane);
  }

  static Row<StripWalk, LaneCounter> counter(Bits first, Index count) {
    return {StripWalk{count}, LaneCounter{first, 1}};
  }

  auto rows_of(Span keys, Index lane) const {
    return make_row(StripWalk{keys.count}, scores_ + (keys.first - part_.keys.first) * tile_stride + lane);
  }

  template <class T>
  void stage_mask(Index lane, Span keys) const {
    stage(head_.by_scores<const T>(work_.mask).from(part_.queries.first + lane, keys.first).transposed(), keys.count,
          lanes_from(lane, part_.queries.count), bias_, tile_stride);
  }

  void add_mask(Index lane, Span keys) const {
    if (keys.count == 0) return;
    const bool boolean = work_.mask_kind == MaskKind::boolean;
    boolean ? stage_mask<std::uint8_t>(lane, keys) : stage_mask<float>(lane, keys);
    const auto scores = rows_of(keys, lane), mask = make_row(StripWalk{keys.count}, bias_);
    boolean ? store(scores += Body::bias_of_flags(mask)) : store(scores += mask);
  }

  const Body& body_;
  const AttentionWork& work_;
  FloatProducts floats_;
  PairProducts pairs_;
  float *scores_, *bias_;
  Head head_;
  bool is_in_pairs_ = false;
  Staircase part_;
};

// Cuts the queries into nearly equal blocks of whole vectors. A register tile that is two vectors wide gets pairs of
// them if it can, since a lone vector is slow.
class QueryBlocks {
 public:
  // The widest blocks of which there are `wanted`, if the queries allow.
  explicit QueryBlocks(Index queries, Index wanted = 1)
      : queries_(queries),
        count_(std::max(ceil_div(queries, tile_queries), std::min(wanted, ceil_div(queries, width)))),
        unit_(micro_vectors == 2 && count_ <= ceil_div(queries, Index{2} * width) ? 2 * width : width) {}

  Index count() const { return count_; }

  // A block after the last one is empty.
  Span operator[](Index block) const {
    if (block >= count_) return {queries_, 0};
    const Index units = ceil_div(queries_, unit_), first = share(units, count_, block) * unit_;
    return {first, std::min(queries_, share(units, count_, block + 1) * unit_) - first};
  }

 private:
  Index queries_, count_, unit_;
};

}  // namespace imbrex::tile::cpu
