// Attention's tiles in LDM. The held side is transposed, one query or key to a lane, so nothing crosses lanes and the
// streamed rows are multiplied as they arrive.
#pragma once

#include "imbrex/tile/reductions.h"
#include "imbrex/tile/sunway/jobs.h"
#include "imbrex/tile/sunway/micro_kernel.h"
#include "imbrex/tile/sunway/transfers.h"

namespace imbrex::tile::sunway {

// One tile of the streamed side, and what goes with it.
struct Streamed {
  Span span;
  Matrix<const float> heads, values;
  Matrix<const float> mask;    // by row and lane
  Matrix<const float> totals;  // of streamed queries: rows of the maxima, the sums, and out . dout
};

class MainLoop {
 public:
  MainLoop(const Job& job, Arena& arena)
      : plan(job.plan_as<AttentionPlan>()), work(plan.work), double_buffers_(job.double_buffers) {
    for (int slot = 0; slot < 2; ++slot) {
      buffers_[slot] = arena.take(plan.rows * (plan.both_sizes() + 3));
      masks_[slot] = arena.take(plan.rows * plan.lanes);
    }
  }

  Matrix<float> take(Arena& arena, Index rows) const {
    return {arena.take(round_up(rows, micro_rows) * plan.lanes), plan.lanes, 1};
  }

  // The last queries come first: under a causal mask they take the longest.
  void move_to(Index task) {
    const Index block = task / work.scores.batch();
    head = task % work.scores.batch();
    held.first = (holds_keys() ? block : plan.blocks() - 1 - block) * plan.lanes;
    held.count = std::min(plan.lanes, plan.held_length() - held.first);
  }

  bool holds_keys() const { return plan.pass == Pass::key_gradients; }
  Matrix<float> matrix(const View& view) const { return view.matrix<float>(work.scores, head); }

  // The held rows of `view`, transposed. These two borrow the streamed side's buffers.
  void hold(const View& view, Index size, Matrix<float> tile) {
    const auto fetch = [&](Index step, int slot) {
      streamed_[slot].heads = gets_[slot].get(buffers_[slot], size, matrix(view).from(held.first + step * plan.rows, 0),
                                              rows_of(step), size);
    };
    pipeline(ceil_div(held.count, plan.rows), double_buffers_, fetch, [&](Index step, int slot) {
      gets_[slot].wait();
      rearrange(streamed_[slot].heads, tile.transposed().from(step * plan.rows, 0), rows_of(step), size);
    });
  }

  void release(Matrix<float> tile, Index size, Matrix<float> to) {
    for (Index step = 0; step * plan.rows < held.count; ++step) {
      float* buffer = buffers_[step % 2];
      puts_[step % 2].wait();
      rearrange(tile.transposed().from(step * plan.rows, 0), {buffer, size, 1}, rows_of(step), size);
      puts_[step % 2].put(to.from(held.first + step * plan.rows, 0), buffer, size, rows_of(step), size);
    }
    for (Transfers& puts : puts_) puts.wait();
  }

  // Scores go out through their own tile's worth of room.
  void put_transposed(Matrix<float> scores, Span rows, float* room, Matrix<float> to) {
    rearrange(scores.transposed(), {room, rows.count, 1}, held.count, rows.count);
    puts_[0].put(to.from(held.first, rows.first), room, rows.count, held.count, rows.count);
    puts_[0].wait();
  }

  template <class Use>
  void for_each_tile(Index begin, Index end, Use use) {
    const auto fetch_step = [&](Index step, int slot) {
      const Index first = begin + step * plan.rows;
      fetch({first, std::min(plan.rows, end - first)}, slot);
    };
    pipeline(ceil_div(std::max<Index>(0, end - begin), plan.rows), double_buffers_, fetch_step,
             [&](Index /*step*/, int slot) {
               gets_[slot].wait();
               use(streamed_[slot]);
             });
  }

  void correlate(Matrix<const float> streamed, Index rows, Matrix<float> held_tile, Index size,
                 Matrix<float> scores) const {
    multiply({streamed, held_tile, scores, rows, held.count, size, false});
  }

  void mix(Matrix<const float> streamed, Index rows, Matrix<float> weights, Index size, Matrix<float> result) const {
    multiply({streamed.transposed(), weights, result, size, held.count, rows, true});
  }

  // Replaces each vector with change(vector, row, lane).
  template <class Change>
  void change(Matrix<float> tile, Index rows, Change change) const {
    for (Index row = 0; row < rows; ++row) {
      for (Index lane = 0; lane < held.count; lane += width)
        store(tile.at(row, lane), change(load(tile.at(row, lane)), row, lane));
    }
  }

  void clear(Matrix<float> tile, Index rows) const {
    change(tile, rows, [](Floats /*old*/, Index /*row*/, Index /*lane*/) { return Floats(0.F); });
  }

  const AttentionPlan& plan;
  const AttentionBackwardWork& work;
  Index head = 0;
  Span held{};

 private:
  Index rows_of(Index step) const { return std::min(plan.rows, held.count - step * plan.rows); }

  void fetch(Span span, int slot) {
    Transfers& gets = gets_[slot];
    const auto rows = [&](const View& view, Index size, float* buffer) {
      return gets.get(buffer, size, matrix(view).from(span.first, 0), span.count, size);
    };
    float* values = buffers_[slot] + plan.rows * work.head_size;
    float* totals = values + plan.rows * work.value_size;
    Streamed& tile = streamed_[slot];
    tile = {span,
            rows(holds_keys() ? work.query : work.key, work.head_size, buffers_[slot]),
            rows(holds_keys() ? work.dout : work.value, work.value_size, values),
            {},
            {totals, plan.rows, 1}};
    if (work.mask_kind != MaskKind::none) {
      const Span queries = holds_keys() ? span : held, keys = holds_keys() ? held : span;
      tile.mask = gets.get(masks_[slot], keys.count, matrix(work.mask).from(queries.first, keys.first), queries.count,
                           keys.count);
      if (!holds_keys()) tile.mask = tile.mask.transposed();
    }
    if (!holds_keys()) return;
    gets.get(totals, plan.rows, matrix(work.statistics).from(0, span.first), 2, span.count);
    gets.get(totals + 2 * plan.rows, span.count, {plan.out_dot_douts + head * work.scores.rows() + span.first, 0, 1}, 1,
             span.count);
  }

  bool double_buffers_;
  float *buffers_[2] = {}, *masks_[2] = {};
  Streamed streamed_[2] = {};
  Transfers gets_[2], puts_[2];
};

// Vectors of a tile that are `step` floats apart: down some lanes, or along a row.
struct Strip {
  float* data;
  Index step;
};

using LaneCounter = LanesCounter<Bits>;

struct StripWalk {
  Index length;

  struct Cursor {
    using Floats = sunway::Floats;
    Index number;

    Floats load(Strip strip) const { return sunway::load(strip.data + number * strip.step); }
    Bits load(const LaneCounter& counter) const { return counter.at(number); }
    void store(Strip strip, Floats x) const { sunway::store(strip.data + number * strip.step, x); }
  };

  template <class Visit>
  void each(Visit visit) const {
    for (Index number = 0; number < length; ++number) visit(Cursor{number});
  }

  template <class Fold, class E>
  Totals<Floats, 1> reduce(Fold fold, const E& value) const {
    Floats total = Fold::identity;
    for (Index number = 0; number < length; ++number) total = fold(total, value.at(Cursor{number}));
    return {{total}};
  }
};

}  // namespace imbrex::tile::sunway
