// What attention's kernels share. A block holds some queries or some keys of one head, 16 to a warp, and the other
// side streams past them. Each side has a matrix of the head's size and one of the values' size.
#pragma once

#include <algorithm>

#include "imbrex/tile/cuda/fragments.cuh"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cuda {

constexpr Index largest_head = 256;
constexpr int sweep_threads = 128;

// The columns of a result that fit a thread's registers. A wider result takes several blocks.
constexpr unsigned slab_columns = 128;
using Slab = Sums[slab_columns / 8];

struct Side {
  View heads, values;
  Index length;
};

template <class Unit, unsigned Streamed>
class Sweep {
 public:
  using Tile = SharedTile<typename Unit::Element>;
  using Scores = Sums[Streamed / 8];
  static constexpr unsigned streamed_rows = Streamed;

  // `held.values` may be absent. `widest` is the widest result.
  Sweep(const AttentionWork& work, const Side& held, const Side& streamed, Index widest)
      : heads_(work.scores),
        held_(held),
        streamed_(streamed),
        head_size_(work.head_size),
        value_size_(work.value_size),
        head_panels_(ceil_div(head_size_, Tile::panel_columns)),
        value_panels_(ceil_div(value_size_, Tile::panel_columns)),
        held_value_panels_(held.values.data != nullptr ? value_panels_ : 0),
        slabs_(std::max<Index>(1, ceil_div(widest, slab_columns))) {
    if (shared_bytes() > Unit::most_shared_bytes) stages_ = 1;
    if (shared_bytes() > Unit::most_shared_bytes) held_rows_ /= 2;
    groups_ = ceil_div(held.length, held_rows_);
  }

  Grid grid() const {
    return {heads_.batch() * groups_ * slabs_, static_cast<int>(threads()), static_cast<int>(shared_bytes())};
  }

  IMBREX_DEVICE Index head() const { return block() / slabs_ / groups_; }
  IMBREX_DEVICE unsigned first_column() const { return block() % slabs_ * slab_columns; }

  // The last rows come first: as queries under a causal mask they take the longest.
  IMBREX_DEVICE Span held_rows() const {
    return {Index{groups_ - 1 - block() / slabs_ % groups_} * held_rows_, held_rows_};
  }
  IMBREX_DEVICE Index warp_row() const { return held_rows().first + Index{16} * warp_number(); }

  // Calls visit(first, tiles) for each run of the streamed side's rows.
  template <class Visit>
  IMBREX_DEVICE void for_each_run(Index begin, Index end, Visit visit) const {
    if (begin >= end) return;
    const Pair<AnyMatrix> streamed = matrices(streamed_);
    start_fetch(held(), matrices(held_), held_rows().first, held_.length);
    start_fetch(stage(0), streamed, begin, streamed_.length);
    unsigned current = 0;
    IMBREX_NO_UNROLL
    for (Index first = begin; first < end; first += Streamed) {
      const unsigned next = stages_ - 1 - current;
      const bool has_next = first + Streamed < end;
      wait_for_copies<0>();
      sync_block();
      if (has_next && stages_ == 2) start_fetch(stage(next), streamed, first + Streamed, streamed_.length);
      if (warp_row() < held_.length) visit(first, stage(current));
      if (has_next && stages_ == 1) {
        sync_block();
        start_fetch(stage(next), streamed, first + Streamed, streamed_.length);
      }
      current = next;
    }
  }

  IMBREX_DEVICE Pair<Tile> held() const { return tiles(shared_memory(), held_rows_, held_value_panels_); }

  // This warp's held rows against the streamed ones.
  IMBREX_DEVICE static void correlate(Scores& scores, Tile held, Tile streamed, unsigned size) {
    IMBREX_NO_UNROLL
    for (unsigned k = 0; k < size; k += Unit::depth) {
      const auto a = load_a<Unit, Lines::along_depth>(held, 16 * warp_number(), k);
      IMBREX_UNROLL
      for (unsigned j = 0; j < Streamed; j += 16)
        multiply_pair<Unit>(&scores[j / 8], a, load_b<Unit, Lines::along_depth>(streamed, j, k));
    }
  }

  // Adds this block's columns of the streamed rows, by their weights.
  IMBREX_DEVICE void mix(Slab& slab, const Scores& weights, Tile streamed, unsigned size) const {
    decltype(sums_as_a<Unit>(weights)) a[Streamed / Unit::depth];
    IMBREX_UNROLL
    for (unsigned k = 0; k < Streamed; k += Unit::depth) a[k / Unit::depth] = sums_as_a<Unit>(&weights[k / 8]);
    streamed.data += first_column() / Tile::panel_columns * Streamed * panel_bytes;
    IMBREX_UNROLL
    for (unsigned j = 0; j < slab_columns; j += 16) {
      if (first_column() + j >= size) continue;
      IMBREX_UNROLL
      for (unsigned k = 0; k < Streamed; k += Unit::depth)
        multiply_pair<Unit>(&slab[j / 8], a[k / Unit::depth], load_b<Unit, Lines::across_paired_depth>(streamed, j, k));
    }
  }

  // Each of a thread's two rows has a factor.
  IMBREX_DEVICE void write_slab(const View& view, const Slab& slab, unsigned size, Pair<float> factors) const {
    IMBREX_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const Index row = warp_row() + row_of_sum(i);
      const unsigned column = first_column() + column_of_sum(0);
      if (row >= held_.length) continue;
      const AnyMatrix to = entered(heads_, view, {head(), row, column});
      const float factor = i == 0 ? factors.first : factors.second;
      IMBREX_UNROLL
      for (unsigned j = 0; j < slab_columns / 4; ++j) {
        const unsigned step = j / 2 * 8 + j % 2;
        if (column + step < size)
          write_element(to.data, to.format, step * to.column_stride, slab[j / 2].at[i + j % 2] * factor);
      }
    }
  }

 private:
  IMBREX_DEVICE static unsigned block() { return static_cast<unsigned>(block_number()); }
  IMBREX_KERNEL unsigned threads() const { return held_rows_ / 16 * warp_width; }
  IMBREX_KERNEL unsigned held_bytes() const { return held_rows_ * (head_panels_ + held_value_panels_) * panel_bytes; }
  IMBREX_KERNEL unsigned stage_bytes() const { return Streamed * (head_panels_ + value_panels_) * panel_bytes; }
  unsigned shared_bytes() const { return held_bytes() + stages_ * stage_bytes(); }

  IMBREX_DEVICE Pair<Tile> tiles(char* data, unsigned rows, unsigned value_panels) const {
    const Tile heads{data, rows, head_panels_};
    return {heads, {data + heads.bytes(), rows, value_panels}};
  }

  IMBREX_DEVICE Pair<Tile> stage(unsigned number) const {
    return tiles(shared_memory() + (held_bytes() + number * stage_bytes()), Streamed, value_panels_);
  }

  IMBREX_DEVICE Pair<AnyMatrix> matrices(const Side& side) const {
    return {entered(heads_, side.heads, {head(), 0, 0}), entered(heads_, side.values, {head(), 0, 0})};
  }

  IMBREX_DEVICE void start_fetch(Pair<Tile> to, Pair<AnyMatrix> from, Index first, Index length) const {
    fetch<AsynchronousCopies>(to.first, from.first.from(first, 0), length - first, head_size_, threads());
    fetch<AsynchronousCopies>(to.second, from.second.from(first, 0), length - first, value_size_, threads());
    commit_copies();
  }

  Shape heads_;
  Side held_, streamed_;
  unsigned head_size_, value_size_, head_panels_, value_panels_, held_value_panels_, slabs_;
  unsigned held_rows_ = 16 * sweep_threads / warp_width, stages_ = 2, groups_ = 0;
};

// Scales one head's products, and applies its masks.
template <class Body>
class ScoreRule {
 public:
  IMBREX_DEVICE ScoreRule(const Body& body, const AttentionWork& work, Index head)
      : body_(body),
        work_(work),
        head_(Body::modifies ? head % work.heads : 0),
        mask_offset_(offsets_of<1>(work.scores, &work.mask, {head, 0, 0}).at[0]) {}

  // `scores` start at `corner`, which is a query and a key. Their rows are queries, unless they are `Transposed`.
  // A backward pass also wants a modifier's `slopes`.
  template <bool Transposed, unsigned Tiles, class Slopes = std::nullptr_t>
  IMBREX_DEVICE void apply(Sums (&scores)[Tiles], Pair<Index> corner, [[maybe_unused]] Slopes slopes = {}) const {
    const Index queries_end = corner.first + (Transposed ? 8 * Tiles : 16);
    const Index keys_end = corner.second + (Transposed ? 16 : 8 * Tiles);
    const bool is_plain = work_.mask_kind == MaskKind::none && queries_end <= work_.scores.rows() &&
                          keys_end <= body_.visible_keys(corner.first + 1, work_.scores.columns());
    IMBREX_UNROLL
    for (Sums& sums : scores) {
      IMBREX_UNROLL
      for (float& score : sums.at) score *= body_.scale;
    }
    if constexpr (Body::modifies) {
      for_each_score<Transposed, Tiles>(corner, [&](unsigned j, int i, Index query, Index key) {
        float& score = scores[j].at[i];
        if constexpr (std::is_pointer_v<Slopes>) {
          const auto modified =
              body_.modify_with_slope(score, head_, static_cast<float>(query), static_cast<float>(key));
          score = modified.value;
          slopes[j].at[i] = modified.slope;
        } else {
          score = body_.modify(score, head_, static_cast<float>(query), static_cast<float>(key));
        }
      });
    }
    if (is_plain) return;
    for_each_score<Transposed, Tiles>(corner, [&](unsigned j, int i, Index query, Index key) {
      scores[j].at[i] = masked(scores[j].at[i], query, key);
    });
  }

 private:
  template <bool Transposed, unsigned Tiles, class Visit>
  IMBREX_DEVICE static void for_each_score(Pair<Index> corner, Visit visit) {
    IMBREX_UNROLL
    for (unsigned j = 0; j < Tiles; ++j) {
      IMBREX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const unsigned row = row_of_sum(i), column = 8 * j + column_of_sum(i);
        visit(j, i, corner.first + (Transposed ? column : row), corner.second + (Transposed ? row : column));
      }
    }
  }

  IMBREX_DEVICE float masked(float score, Index query, Index key) const {
    if (query >= work_.scores.rows() || key >= body_.visible_keys(query + 1, work_.scores.columns())) return -infinity;
    if (work_.mask_kind == MaskKind::none) return score;
    const View& mask = work_.mask;
    const Index offset = mask_offset_ + query * mask.row_stride() + key * mask.column_stride();
    if (work_.mask_kind == MaskKind::additive) return score + read_element(mask.data, mask.format, offset);
    return score + Body::bias_of_flags(static_cast<float>(read(static_cast<const std::uint8_t*>(mask.data) + offset)));
  }

  const Body& body_;
  const AttentionWork& work_;
  Index head_, mask_offset_;
};

}  // namespace imbrex::tile::cuda
