// Attention's tiles on the CPU.
//
// Scores are held transposed, with one query to a lane. A softmax then needs no operation across
// lanes, and the products read K and V where they lie: only the queries' side is ever transposed.
#pragma once

#include "imbrex/tile/cpu/attention/block_mask.h"
#include "imbrex/tile/cpu/attention/score_function.h"

namespace imbrex::tile::cpu {

// The product of keys or values, where they lie, with a transposed tile.
inline void multiply_with_tile(const Product& product, Index rows, Index lanes, Prefetcher& prefetcher) {
  if (product.a.column_stride == 1) return multiply<Known<0, 1, tile_queries>>(product, rows, lanes, prefetcher);
  if (product.a.row_stride == 1) return multiply<Known<1, 0, tile_queries>>(product, rows, lanes, prefetcher);
  multiply(product, rows, lanes, prefetcher);
}

// Asks for some rows of a head's matrix, if there is such a head.
inline void look_ahead_to(Prefetcher& prefetcher, const AttentionWork& work, const View& view, Index head, Span rows,
                          Index size) {
  if (head < work.scores.batch() && rows.count > 0)
    prefetcher.add(view.any_matrix(work.scores, head).from(rows.first, 0), rows.count, size);
}

template <class Plain>
struct WithModifier : Plain {
  ScoreFunction modifier;  // or none
};

// The masked scores of some queries of one head, against one block of keys after another.
template <class Body>
class ScoreTile {
 public:
  static Index floats(const AttentionWork& work) { return (work.head_size + 2 * tile_keys) * tile_queries; }

  ScoreTile(const Body& body, const AttentionWork& work, Index head, Span queries, float* memory)
      : body_(body),
        work_(work),
        head_(head),
        queries_(queries),
        lanes_(round_up(queries.count, width)),
        key_(work.key.matrix<const float>(work.scores, head)),
        scores_(memory),
        bias_(scores_ + tile_keys * tile_queries),
        query_(bias_ + tile_keys * tile_queries) {
    stage_transposed(work.query, work.head_size, query_);
    for_each_vector(query_, work.head_size, [&](Floats x, Index /*lane*/) { return x * body.scale; });
  }

  Index lanes() const { return lanes_; }
  float* scores() const { return scores_; }
  Index visible_keys() const { return body_.visible_keys(queries_.end(), work_.scores.columns()); }

  // These queries' rows of `view`, one to a lane.
  void stage_transposed(const View& view, Index size, float* tile) const {
    stage(view.matrix<const float>(work_.scores, head_).from(queries_.first, 0).transposed(), size, queries_.count,
          tile, tile_queries);
  }

  void unstage_transposed(const float* tile, Index size, const View& view) const {
    unstage(tile, tile_queries, size, queries_.count,
            view.matrix<float>(work_.scores, head_).from(queries_.first, 0).transposed());
  }

  template <class Change>
  void for_each_vector(float* tile, Index rows, Change change) const {
    for (Index lane = 0; lane < lanes_; lane += width) {
      for (float* at = tile + lane; at < tile + rows * tile_queries; at += tile_queries)
        store(at, change(load(at), lane));
    }
  }

  // A backward pass also wants the modifier's `slopes`.
  void compute(Span keys, const VisibleKeys& visible, Prefetcher& prefetcher, float* slopes = nullptr) {
    keys_ = keys;
    multiply_with_tile(
        {key_.from(keys.first, 0), {query_, tile_queries, 1}, {scores_, tile_queries, 1}, work_.head_size}, keys.count,
        lanes_, prefetcher);
    if (const ScoreFunction& modifier = body_.modifier; modifier.run != nullptr)
      modifier.run(modifier.body, {scores_, slopes, tile_queries, head_ % work_.heads, {queries_.first, lanes_}, keys});
    const Span unmasked = visible.unmasked(keys);
    add_mask(span_between(keys.first, unmasked.first));
    add_mask(span_between(unmasked.end(), keys.end()));
    for (Index lane = 0; lane < lanes_; lane += width) {
      if (body_.visible_keys(queries_.first + lane + 1, keys.end()) < keys.end()) {
        body_.causal_mask(strip(scores_, lane), query_numbers(lane), counter(keys.first));
      }
    }
  }

  auto strip(float* tile, Index lane) const { return make_row(StripWalk{keys_.count}, tile + lane); }

  // Returns each score's position in its head's matrix.
  auto positions(Index lane) const {
    return counter(query_numbers(lane) * static_cast<std::uint32_t>(work_.scores.columns()) +
                   static_cast<std::uint32_t>(keys_.first));
  }

 private:
  Bits query_numbers(Index lane) const {
    return Bits::lane_numbers() + static_cast<std::uint32_t>(queries_.first + lane);
  }
  Row<StripWalk, LaneCounter> counter(Bits first) const { return {StripWalk{keys_.count}, LaneCounter{first, 1}}; }

  template <class T>
  void stage_mask(Span keys) const {
    stage(work_.mask.matrix<const T>(work_.scores, head_).from(queries_.first, keys.first).transposed(), keys.count,
          queries_.count, bias_, tile_queries);
  }

  [[gnu::noinline]] IMBREX_FLATTEN void add_mask(Span keys) const {
    if (keys.count == 0) return;
    const bool boolean = work_.mask_kind == MaskKind::boolean;
    boolean ? stage_mask<std::uint8_t>(keys) : stage_mask<float>(keys);
    for (Index lane = 0; lane < lanes_; lane += width) {
      const auto scores = make_row(StripWalk{keys.count}, scores_ + (keys.first - keys_.first) * tile_queries + lane);
      const auto mask = make_row(StripWalk{keys.count}, bias_ + lane);
      boolean ? store(scores += Body::bias_of_flags(mask)) : store(scores += mask);
    }
  }

  const Body& body_;
  const AttentionWork& work_;
  Index head_;
  Span queries_, keys_{};
  Index lanes_;
  Matrix<const float> key_;
  float *scores_, *bias_, *query_;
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

  Span operator[](Index block) const {
    const Index units = ceil_div(queries_, unit_), first = share(units, count_, block) * unit_;
    return {first, std::min(queries_, share(units, count_, block + 1) * unit_) - first};
  }

 private:
  Index queries_, count_, unit_;
};

}  // namespace imbrex::tile::cpu
