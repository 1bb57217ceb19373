// What attention's kernels share. A block holds some queries or some keys of one head, 16 to a warp, and the other
// side streams past them. Each side has a matrix of the head's size and one of the values' size.
#pragma once

#include <algorithm>

#include "imbrex/tile/cuda/fragments.cuh"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cuda {

constexpr Index largest_head = 256;
constexpr int main_loop_threads = 128;
using MainLoopLimits = KernelLimits<main_loop_threads, ampere>;

// The columns of a result that fit a thread's registers. A wider result takes several blocks.
constexpr unsigned slab_columns = 128;

struct Side {
  View heads, values;
  Index length;
};

template <class Atom, unsigned Streamed>
class MainLoop {
 public:
  using Slab = Accumulator[slab_columns / 8];
  using Tile = SharedTile<typename Atom::Element>;
  using Scores = Accumulator[Streamed / 8];
  static constexpr unsigned streamed_rows = Streamed;

  // `held.values` may be absent. `widest` is the widest result.
  MainLoop(const AttentionWork& work, const Side& held, const Side& streamed, Index widest)
      : heads_(work.scores),
        held_(held),
        streamed_(streamed),
        head_size_(work.head_size),
        value_size_(work.value_size),
        head_panels_(ceil_div(head_size_, Tile::panel_columns)),
        value_panels_(ceil_div(value_size_, Tile::panel_columns)),
        held_value_panels_(held.values.data != nullptr ? value_panels_ : 0),
        slabs_(std::max<Index>(1, ceil_div(widest, slab_columns))) {
    if (shared_bytes() > Atom::most_shared_bytes) stages_ = 1;
    if (shared_bytes() > Atom::most_shared_bytes) held_rows_ /= 2;
    groups_ = ceil_div(held_.length, held_rows_);
  }

  Grid grid() const {
    return {heads_.batch() * groups_ * slabs_, static_cast<int>(threads()), static_cast<int>(shared_bytes())};
  }

  // Which head, columns and rows of the results are this block's.
  IMBREX_DEVICE Index head() const { return block() / slabs_ / groups_; }
  IMBREX_DEVICE unsigned first_column() const { return block() % slabs_ * slab_columns; }

  // The last rows come first: as queries under a causal mask they take the longest.
  IMBREX_DEVICE Span held_rows() const {
    return {Index{groups_ - 1 - block() / slabs_ % groups_} * held_rows_, held_rows_};
  }
  IMBREX_DEVICE Index warp_row() const { return held_rows().first + Index{16} * warp_number(); }

  // Each of a thread's two rows has a factor.
  template <unsigned Tiles>
  IMBREX_DEVICE void write_slab(const View& view, const Accumulator (&slab)[Tiles], unsigned size,
                                Pair<float> factors) const {
    IMBREX_UNROLL
    for (int i = 0; i < 4; i += 2) {
      const Index row = warp_row() + row_of_sum(i);
      const unsigned column = first_column() + column_of_sum(0);
      if (row >= held_.length) continue;
      const AnyMatrix to = entered(heads_, view, {head(), row, column});
      const float factor = i == 0 ? factors.first : factors.second;
      IMBREX_UNROLL
      for (unsigned j = 0; j < 2 * Tiles; ++j) {
        const unsigned step = j / 2 * 8 + j % 2;
        if (column + step < size)
          write_element(to.data, to.format, step * to.column_stride, slab[j / 2].at[i + j % 2] * factor);
      }
    }
  }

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
    for (unsigned k = 0; k < size; k += Atom::size_k) {
      const auto a = load_a<Atom, Lines::k_major>(held, 16 * warp_number(), k);
      IMBREX_UNROLL
      for (unsigned j = 0; j < Streamed; j += 16)
        multiply_pair<Atom>(&scores[j / 8], a, load_b<Atom, Lines::k_major>(streamed, j, k));
    }
  }

  // Adds this block's columns of the streamed rows, by their weights.
  IMBREX_DEVICE void mix(Slab& slab, const Scores& weights, Tile streamed, unsigned size) const {
    decltype(accumulator_as_a<Atom>(weights)) a[Streamed / Atom::size_k];
    IMBREX_UNROLL
    for (unsigned k = 0; k < Streamed; k += Atom::size_k) a[k / Atom::size_k] = accumulator_as_a<Atom>(&weights[k / 8]);
    streamed.data += first_column() / Tile::panel_columns * Streamed * panel_bytes;
    IMBREX_UNROLL
    for (unsigned j = 0; j < slab_columns; j += 16) {
      if (first_column() + j >= size) continue;
      IMBREX_UNROLL
      for (unsigned k = 0; k < Streamed; k += Atom::size_k)
        multiply_pair<Atom>(&slab[j / 8], a[k / Atom::size_k], load_b<Atom, Lines::mn_major_paired>(streamed, j, k));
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
  unsigned held_rows_ = 16 * main_loop_threads / warp_width, groups_ = 0, stages_ = 2;
};

}  // namespace imbrex::tile::cuda
