// Attention's sweep on Hopper, for heads and values of one `Size`. Two warpgroups hold 64 rows each. Both sides arrive
// by TMA, the products read them where they lie, and the weights go from one product to the next in registers.
#pragma once

#include "imbrex/tile/cuda/hopper/boxes.cuh"
#include "imbrex/tile/cuda/hopper/ring.cuh"
#include "imbrex/tile/cuda/sweep.cuh"

namespace imbrex::tile::cuda {

template <class T, unsigned Size, unsigned Streamed>
class GroupSweep : public HeldRows {
 public:
  using Limits = KernelLimits<2 * group_threads, hopper, hopper>;
  using Tile = BoxTile;
  using Scores = Sums[Streamed / 8];
  using Slab = Sums[Size / 8];
  static constexpr unsigned streamed_rows = Streamed;

  // Nothing if TMA cannot address a side. `held.values` may be absent.
  static std::optional<GroupSweep> of(const AttentionWork& work, const Side& held, const Side& streamed) {
    GroupSweep sweep(work.scores, held);
    const auto set = [&](Boxes& boxes, const View& view, Index length, unsigned box_rows) {
      const auto found = Boxes::of(view, work.scores, length, Size, box_rows);
      if (found) boxes = *found;
      return found.has_value();
    };
    if (set(sweep.held_.first, held.heads, held.length, rows) &&
        (!sweep.holds_values_ || set(sweep.held_.second, held.values, held.length, rows)) &&
        set(sweep.streamed_.first, streamed.heads, streamed.length, Streamed) &&
        set(sweep.streamed_.second, streamed.values, streamed.length, Streamed))
      return sweep;
    return {};
  }

  Grid grid() const {
    return {blocks(), Limits::most_threads,
            static_cast<int>(AlignedShared::overhead + held_bytes() + stages * stage_bytes)};
  }

  // Calls visit(first, tiles) for each run of the streamed side's rows. The first warp also fetches the next run.
  template <class Visit>
  IMBREX_DEVICE void for_each_run(Index begin, Index end, Visit visit) const {
    if (begin >= end) return;
    Ring<stages> ring(AlignedShared::barriers()), ahead = ring;
    Barrier* arrival = AlignedShared::barriers() + Ring<stages>::barriers;
    if (thread_number() == 0) {
      init_barrier(arrival, 1);
      ring.init(Limits::most_threads / warp_width);
      arrive_expecting(arrival, held_bytes());
      held_.first.load(held().first, {head(), held_rows().first, 0}, arrival);
      if (holds_values_) held_.second.load(held().second, {head(), held_rows().first, 0}, arrival);
    }
    sync_block();
    fetch(ahead, begin);
    wait_for_phase(arrival, 0);
    IMBREX_NO_UNROLL
    for (Index first = begin; first < end; first += Streamed, ring.advance()) {
      if (first + Streamed < end) fetch(ahead, first + Streamed);
      ring.wait_until_full();
      visit(first, stage(ring.stage()));
      ring.release();
    }
  }

  IMBREX_DEVICE static Pair<Tile> held() { return tiles(0, rows); }

  IMBREX_DEVICE static void correlate(Scores& scores, Tile held, Tile streamed, unsigned /*size*/) {
    const unsigned first_row = warp_number() / group_warps * 64;
    pin_all(scores);
    fence_products();
    IMBREX_UNROLL
    for (unsigned k = 0; k < Size; k += 16)
      wgmma<false, false>(T{}, scores, describe<hopper>(held, true, first_row, k),
                          describe<hopper>(streamed, true, 0, k), k > 0);
    commit_products();
    wait_for_products<0>();
    pin_all(scores);
  }

  IMBREX_DEVICE static void mix(Slab& slab, const Scores& weights, Tile streamed, unsigned /*size*/) {
    Words<4> a[Streamed / 16];
    IMBREX_UNROLL
    for (unsigned k = 0; k < Streamed; k += 16) a[k / 16] = sums_as_a<HalfUnit<T>>(&weights[k / 8]);
    pin_all(a);
    pin_all(slab);
    fence_products();
    IMBREX_UNROLL
    for (unsigned k = 0; k < Streamed; k += 16) wgmma(T{}, slab, a[k / 16], describe<hopper>(streamed, false, 0, k));
    commit_products();
    wait_for_products<0>();
    pin_all(slab);
  }

 private:
  // With three stages, the warpgroups can be a run apart: one multiplies while the other takes its softmax.
  static constexpr unsigned rows = 128, stages = 3, row_bytes = Size * sizeof(T),
                            stage_bytes = 2 * Streamed * row_bytes;

  GroupSweep(const Shape& heads, const Side& held)
      : HeldRows(heads, held.length, Size), holds_values_(held.values.data != nullptr) {
    hold(rows);
  }

  IMBREX_KERNEL unsigned held_bytes() const { return (holds_values_ ? 2 : 1) * rows * row_bytes; }
  IMBREX_DEVICE Pair<Tile> stage(unsigned number) const { return tiles(held_bytes() + number * stage_bytes, Streamed); }

  IMBREX_DEVICE static Pair<Tile> tiles(unsigned offset, unsigned count) {
    constexpr unsigned panels = Size / Tile::panel_columns;
    return {{AlignedShared::tiles(offset), count, panels},
            {AlignedShared::tiles(offset + count * row_bytes), count, panels}};
  }

  IMBREX_DEVICE void fetch(Ring<stages>& ahead, Index first) const {
    if (warp_number() > 0) return;
    ahead.wait_until_empty();
    if (lane_number() == 0) {
      arrive_expecting(ahead.full(), stage_bytes);
      streamed_.first.load(stage(ahead.stage()).first, {head(), first, 0}, ahead.full());
      streamed_.second.load(stage(ahead.stage()).second, {head(), first, 0}, ahead.full());
    }
    sync_warp();
    ahead.advance();
  }

  Pair<Boxes> held_, streamed_;
  bool holds_values_;
};

}  // namespace imbrex::tile::cuda
