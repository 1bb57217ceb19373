// A summary of attention's mask, by blocks of queries and keys. Tiles compute only the keys that it leaves visible,
// and read the mask only where it changes a score. Heads that share a mask share its summary.
#pragma once

#include "imbrex/tile/cpu/attention/head.h"
#include "imbrex/tile/cpu/attention/strip_walk.h"
#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

inline Span span_between(Index first, Index end) { return {first, std::max<Index>(end - first, 0)}; }

inline Span intersection(Span a, Span b) {
  return span_between(std::max(a.first, b.first), std::min(a.end(), b.end()));
}

inline Span hull(Span a, Span b) {
  if (a.count == 0 || b.count == 0) return a.count == 0 ? b : a;
  return span_between(std::min(a.first, b.first), std::max(a.end(), b.end()));
}

constexpr Index group_queries = 16;  // They share a summary.

// The keys of one block, for some queries.
struct MaskBlock {
  Span visible;   // to a query that has an ordinary score, beside which the lowest float hides a key
  Span finite;    // to any other, for which only minus infinity does
  Span unmasked;  // for all the queries: their bias is zero
};

// The keys that some queries of one head attend to. Blocks start at multiples of `tile_keys`, and hidden keys add
// only zeros, so the order of every sum over keys is fixed.
struct VisibleKeys {
  const MaskBlock* blocks = nullptr;  // a row for each group of queries; none without a mask
  Index groups = 0, stride = 0;
  Span MaskBlock::* seen = &MaskBlock::visible;

  // The first block's worth of keys from `first` up to `end`. It is empty if there are no more.
  Span next(Index first, Index end) const {
    for (Index block = first / tile_keys; block * tile_keys < end; ++block) {
      Span keys{block * tile_keys, blocks == nullptr ? tile_keys : 0};
      for (Index group = 0; group < groups; ++group) keys = hull(keys, blocks[group * stride + block].*seen);
      keys = intersection(keys, span_between(first, end));
      if (keys.count > 0) return keys;
    }
    return {end, 0};
  }

  // Returns where the keys of one group of queries end, among those that `next` gave.
  Index end_for(Index group, Span keys) const {
    if (groups == 0) return keys.end();
    const Span part = intersection(keys, block_of(group, keys).*seen);
    return part.count > 0 ? part.end() : keys.first;
  }

  // Returns the part of those keys that needs no mask.
  Span unmasked(Index group, Span keys) const {
    const Span part = groups == 0 ? keys : intersection(keys, block_of(group, keys).unmasked);
    return part.count > 0 ? part : Span{keys.first, 0};
  }

  // A mask that is the same for all queries has one group.
  const MaskBlock& block_of(Index group, Span keys) const {
    return blocks[std::min(group, groups - 1) * stride + keys.first / tile_keys];
  }

  // Counts the keys under a mask of the lowest float as visible too. A query with no ordinary score needs them.
  VisibleKeys with_lowest_float() const { return {blocks, groups, stride, &MaskBlock::finite}; }
};

// Finds the first and the last key that pass a test, from a vector of keys at a time.
class KeyBounds {
 public:
  void add(Mask passes, Floats keys) {
    negated_first_ = where(passes, max(negated_first_, -keys), negated_first_);
    end_ = where(passes, keys + 1.F, end_);
    count_ = count_ + where(passes, Floats(1.F), Floats(0.F));
  }

  Span bounds(Index origin) const {
    const auto end = static_cast<Index>(fold_lanes(MaxFold{}, end_));
    const Index first = end == 0 ? 0 : static_cast<Index>(-fold_lanes(MaxFold{}, negated_first_));
    return span_between(origin + first, origin + end);
  }

  // Empty unless all that lie between them pass too.
  Span run(Index origin) const {
    const Span span = bounds(origin);
    return static_cast<Index>(fold_lanes(SumFold{}, count_)) == span.count ? span : Span{origin, 0};
  }

 private:
  Floats negated_first_ = -infinity, end_ = 0.F, count_ = 0.F;
};

template <class Body>
class BlockMask {
 public:
  BlockMask(const Context& context, Temporaries& temporaries, const AttentionWork& work) : work_(work) {
    if (work.mask_kind == MaskKind::none) return;
    Shape distinct;   // This is the batch of masks, without the axes along which they broadcast.
    View first_head;  // It leads from a mask in that batch to the first head that has it.
    Index matrices = 1, heads = 1;
    for (int axis = row_axis - 1; axis >= 0; heads *= work.scores.sizes[axis--]) {
      const bool counts_sequences = work.sequences != nullptr && heads >= work.heads;  // Each has its own part.
      if (work.mask.strides[axis] == 0 && !counts_sequences) continue;
      distinct.sizes[axis] = work.scores.sizes[axis];
      first_head.strides[axis] = heads;
      numbering_.strides[axis] = std::exchange(matrices, matrices * distinct.sizes[axis]);
    }
    rows_ = work.mask.row_stride() == 0 ? 1 : work.scores.rows();
    groups_ = ceil_div(rows_, group_queries);
    const Index keys = work.scores.columns(), tasks = matrices * groups_;
    stride_ = ceil_div(keys, tile_keys);
    blocks_ = temporaries.take<MaskBlock>(std::max<Index>(tasks * stride_, 1));
    for_each_task(context, tasks, workers_for(context, tasks, matrices * rows_ * keys), [&](Index task, int) {
      const Head head(work, first_head.offset(distinct, task / groups_));
      const Span queries =
          intersection({task % groups_ * group_queries, group_queries}, {0, std::min(rows_, head.queries)});
      for (Index block = 0; queries.count > 0 && block * tile_keys < head.keys; ++block) {
        const Span some = intersection({block * tile_keys, tile_keys}, {0, head.keys});
        blocks_[task * stride_ + block] = work.mask_kind == MaskKind::boolean
                                              ? summarise<std::uint8_t>(head, queries, some)
                                              : summarise<float>(head, queries, some);
      }
    });
  }

  VisibleKeys keys_of(const Head& head, Span queries) const {
    if (blocks_ == nullptr) return {};
    if (rows_ == 1) queries = {0, 1};
    const Index first = queries.first / group_queries, matrix = head.offset(numbering_);
    return {blocks_ + (matrix * groups_ + first) * stride_, ceil_div(queries.end(), group_queries) - first, stride_};
  }

  // Whether queries with these largest scores may give weight to keys that have the lowest float.
  bool lets_lowest_float_count(const float* maxima, Index queries) const {
    const auto is_ordinary = [](float maximum) { return maximum > Body::least_ordinary_score; };
    return work_.mask_kind == MaskKind::additive && !std::all_of(maxima, maxima + queries, is_ordinary);
  }

 private:
  template <class T>
  IMBREX_FLATTEN MaskBlock summarise(const Head& head, Span queries, Span keys) const {
    const auto mask = head.by_scores<const T>(work_.mask).from(queries.first, keys.first);
    // A bias that hides nothing, such as ALiBi's, is not worth reading twice.
    if constexpr (std::is_same_v<T, float>) {
      const float first = *mask.at(0, 0), last = *mask.at(0, keys.count - 1);
      if (first != last && std::min(first, last) > Body::least_ordinary_score) return {keys, keys, {keys.first, 0}};
    }
    KeyBounds visible, finite, unmasked;
    alignas(64) float tile[group_queries * tile_stride];  // Each lane has one key.
    for_each_cursor(0, keys.count, [&](auto at) {
      const Index lane = at.column % tile_queries;
      if (lane == 0)
        stage(mask.from(0, at.column), queries.count, std::min(tile_queries, keys.count - at.column), tile,
              tile_stride);
      const auto strip = make_row(StripWalk{queries.count}, tile + lane);
      const Floats numbers = to_floats(at.load(Counter{0, 1})), nonzero = row_sum(where(strip == 0.F, 0.F, 1.F));
      const Mask inside = first_lanes(at.count);
      if constexpr (std::is_same_v<T, float>) {
        visible.add(inside && Body::count_live(strip, Floats(0.F)) > 0.F, numbers);
        finite.add(inside && Body::count_live(strip, Floats(-infinity)) > 0.F, numbers);
        unmasked.add(inside && nonzero == 0.F, numbers);
      } else {
        visible.add(nonzero > 0.F, numbers);
        unmasked.add(nonzero == static_cast<float>(queries.count), numbers);
      }
    });
    const Span seen = visible.bounds(keys.first);
    return {seen, std::is_same_v<T, float> ? finite.bounds(keys.first) : seen, unmasked.run(keys.first)};
  }

  const AttentionWork& work_;
  View numbering_;  // It leads from a head to its mask's summary.
  Index rows_ = 0, groups_ = 0, stride_ = 0;
  MaskBlock* blocks_ = nullptr;
};

}  // namespace imbrex::tile::cpu
