// The `gemm` schedule on a compute core: SUMMA over the mesh, or a small product on each core by itself.
//
// In a step, each core of a team fetches one piece of A and one of B, and between them the team has `side` pieces'
// K. The next step's pieces, and the last block's tile of C, are on their way meanwhile.
#pragma once

#include "imbrex/tile/sunway/map.h"
#include "imbrex/tile/sunway/mesh.h"
#include "imbrex/tile/sunway/micro_kernel.h"

namespace imbrex::tile::sunway {

class GemmSchedule {
 public:
  GemmSchedule(const Job& job, const TileFunction& epilogue)
      : job_(job),
        plan_(job.plan_as<GemmPlan>()),
        work_(plan_.work),
        shape_(work_.result.shape),
        epilogue_(epilogue),
        share_(share_of(job)),
        mesh_row_(CRTS_rid % plan_.side),
        mesh_column_(CRTS_cid % plan_.side),
        steps_per_block_(std::max<Index>(1, ceil_div(work_.size_k, step_k()))),
        mesh_(arena_, {plan_.tile_rows * piece_k, plan_.tile_columns * piece_k}, job.double_buffers),
        streamer_(shape_, job.double_buffers) {
    for (int slot = 0; slot < 2; ++slot) {
      fetched_[slot] = {arena_.take(plan_.tile_rows * piece_k), arena_.take(plan_.tile_columns * piece_k)};
      tiles_[slot] = arena_.take(plan_.tile_rows * plan_.tile_columns);
    }
    repacked_ = arena_.take(plan_.tile_columns * piece_k);
    bias_gradient_ = arena_.take(std::max(plan_.tile_rows, plan_.tile_columns));
    const Index band = GemmPlan::band_rows * plan_.tile_columns;
    streamer_.add(arena_, 0, work_.bias_or_c, Role::in, band);
    for (int i = 1; i < epilogue.roles.count; ++i) {
      if (!is_c(i)) streamer_.add(arena_, i, work_.result.operands[i], epilogue.roles.of[i], band);
    }
  }

  static Share share_of(const Job& job) {
    const auto& plan = job.plan_as<GemmPlan>();
    return plan.side == 1 ? share_of_core(plan.blocks(), job.groups) : Share(plan.blocks(), CRTS_cgn, job.groups);
  }

  void run() {
    pipeline(
        share_.count * steps_per_block_, job_.double_buffers, [&](Index step, int slot) { fetch(step, slot); },
        [&](Index step, int slot) { use(step, slot); });
    put_rows(finished_.rows.count);
    for (Transfers& puts : puts_) puts.wait();
  }

 private:
  static constexpr Index piece_k = GemmPlan::piece_k;

  Index step_k() const { return plan_.side * piece_k; }
  bool is_c(int operand) const { return work_.result.operands[operand].data == work_.result.operands[0].data; }

  static Span clipped(Index first, Index count, Index end) { return {first, std::clamp<Index>(end - first, 0, count)}; }

  TilePlace tile_of(Index step) const {
    const Index block = share_[step / steps_per_block_], across = block % plan_.across,
                down = block / plan_.across % plan_.down;
    return {block / plan_.across / plan_.down,
            clipped((down * plan_.side + mesh_row_) * plan_.tile_rows, plan_.tile_rows, shape_.rows()),
            clipped((across * plan_.side + mesh_column_) * plan_.tile_columns, plan_.tile_columns, shape_.columns())};
  }

  Span k_of(Index step, Index piece) const {
    return clipped(step % steps_per_block_ * step_k() + piece * piece_k, piece_k, work_.size_k);
  }

  // A piece keeps the orientation that it has in main memory. `room` is its most rows and columns.
  static Matrix<float> layout(const View& view, float* buffer, Pair<Index> room) {
    const Matrix<const float> main{nullptr, view.row_stride(), view.column_stride()};
    return is_by_columns(view) ? as_fetched(buffer, room.first, main.transposed()).transposed()
                               : as_fetched(buffer, room.second, main);
  }

  static bool is_by_columns(const View& view) { return view.row_stride() == 1 && view.column_stride() != 1; }

  void fetch_piece(int slot, const View& view, const TilePlace& place, float* buffer, Pair<Index> room) {
    const auto main = view.matrix<const float>(shape_, place.entry).from(place.rows.first, place.columns.first);
    is_by_columns(view) ? gets_[slot].get(buffer, room.first, main.transposed(), place.columns.count, place.rows.count)
                        : gets_[slot].get(buffer, room.second, main, place.rows.count, place.columns.count);
  }

  void fetch(Index step, int slot) {
    const TilePlace tile = tile_of(step);
    fetch_piece(slot, work_.a, {tile.entry, tile.rows, k_of(step, mesh_column_)}, fetched_[slot].first,
                {plan_.tile_rows, piece_k});
    fetch_piece(slot, work_.b, {tile.entry, k_of(step, mesh_row_), tile.columns}, fetched_[slot].second,
                {piece_k, plan_.tile_columns});
  }

  void use(Index step, int slot) {
    const TilePlace tile = tile_of(step);
    const Index c_slot = step / steps_per_block_ % 2;
    const Matrix<float> c{tiles_[c_slot], plan_.tile_columns, 1};
    put_rows(ceil_div(plan_.tile_rows, steps_per_block_));
    gets_[slot].wait();
    puts_[c_slot].wait();

    Pair<float*> own = fetched_[slot];
    Matrix<float> b = layout(work_.b, own.second, {piece_k, plan_.tile_columns});
    if (b.column_stride != 1) {
      const Matrix<float> by_rows{repacked_, plan_.tile_columns, 1};
      rearrange(b, by_rows, k_of(step, mesh_row_).count, tile.columns.count);
      b = by_rows;
      own.second = repacked_;
    }
    const auto add_piece = [&](int round, Pair<float*> pieces) {
      const Span size_k = k_of(step, round);
      const Product product{layout(work_.a, pieces.first, {plan_.tile_rows, piece_k}),
                            {pieces.second, b.row_stride, 1},
                            c,
                            tile.rows.count,
                            tile.columns.count,
                            size_k.count,
                            size_k.first > 0};
      multiply(product);
      sum_bias_gradient(tile, product);
    };
    const Index rounds = std::clamp<Index>(ceil_div(work_.size_k - k_of(step, 0).first, piece_k), 1, plan_.side);
    plan_.side == 1 ? add_piece(0, own) : mesh_.exchange(own, static_cast<int>(rounds), add_piece);

    if ((step + 1) % steps_per_block_ != 0) return;
    finish(tile, c);
    finished_ = tile;
    finished_slot_ = c_slot;
    finished_rows_ = c.data;
    if (job_.double_buffers) return;
    put_rows(tile.rows.count);
    puts_[c_slot].wait();
  }

  // A finished tile leaves a few rows in each step. All at once, it would hold up the next pieces.
  void put_rows(Index most) {
    const Index rows = std::min(most, finished_.rows.count);
    const auto c = work_.result.operands[0].matrix<float>(shape_, finished_.entry);
    puts_[finished_slot_].put(c.from(finished_.rows.first, finished_.columns.first), finished_rows_, plan_.tile_columns,
                              rows, finished_.columns.count);
    finished_.rows = {finished_.rows.first + rows, finished_.rows.count - rows};
    finished_rows_ += rows * plan_.tile_columns;
  }

  // Within a tile. All the cores that receive a piece share its sums, in the first block that has it.
  Span summed_lanes(const TilePlace& tile) const {
    const Span lanes = work_.sums_b ? tile.columns : tile.rows, others = work_.sums_b ? tile.rows : tile.columns;
    const Index place = work_.sums_b ? mesh_row_ : mesh_column_, each = ceil_div(lanes.count, plan_.side);
    const bool is_first = others.first == place * (work_.sums_b ? plan_.tile_rows : plan_.tile_columns);
    return clipped(place * each, work_.bias_gradient != nullptr && is_first ? each : 0, lanes.count);
  }

  void sum_bias_gradient(const TilePlace& tile, const Product& product) const {
    const Matrix<const float> piece = work_.sums_b ? product.b.transposed() : product.a;
    const Span lanes = summed_lanes(tile);
    for (Index lane = lanes.first; lane < lanes.end(); ++lane) {
      float total = 0;
      for (Index k = 0; k < product.size_k; ++k) total += read(piece.at(lane, k));
      note_arithmetic(static_cast<int>(product.size_k) + 1);
      write(bias_gradient_ + lane, product.adds ? read(bias_gradient_ + lane) + total : total);
    }
  }

  void finish(const TilePlace& tile, Matrix<float> c) {
    if (const Span lanes = summed_lanes(tile); lanes.count > 0) {
      Transfers transfers;
      float* to = work_.bias_gradient + (work_.sums_b ? tile.columns : tile.rows).first + lanes.first;
      transfers.put({to, 0, 1}, bias_gradient_ + lanes.first, lanes.count, 1, lanes.count);
      transfers.wait();
    }
    if (tile.columns.count == 0 || (work_.bias_or_c.data == nullptr && epilogue_.roles.count == 0)) return;
    const auto band = [&](Index number) {
      return TilePlace{tile.entry,
                       clipped(tile.rows.first + number * GemmPlan::band_rows, GemmPlan::band_rows, tile.rows.end()),
                       tile.columns};
    };
    streamer_.run(ceil_div(tile.rows.count, GemmPlan::band_rows), band,
                  [&](Index number, const TilePlace& place, const Matrix<float>* staged) {
                    finish_band(place, c.from(number * GemmPlan::band_rows, 0), staged);
                  });
  }

  // The bias or C is staged in C's place.
  void finish_band(const TilePlace& place, Matrix<float> c, const Matrix<float>* staged) const {
    for (Index row = 0; staged[0].data != nullptr && row < place.rows.count; ++row) {
      for_each_cursor(0, place.columns.count, [&](TileCursor cursor) {
        store(c.at(row, cursor.column), load(c.at(row, cursor.column)) + cursor.load(staged[0].from(row, 0)));
      });
    }
    Matrix<float> tiles[max_operands];
    for (int i = 0; i < epilogue_.roles.count; ++i) tiles[i] = is_c(i) ? c : staged[i];
    epilogue_.apply(job_, work_.result, place, tiles);
  }

  const Job& job_;
  const GemmPlan& plan_;
  const GemmWork& work_;
  const Shape& shape_;
  TileFunction epilogue_;
  Share share_;
  Index mesh_row_, mesh_column_, steps_per_block_;
  Arena arena_;
  Mesh mesh_;
  Streamer streamer_;
  Pair<float*> fetched_[2] = {};
  float* tiles_[2] = {};
  float *repacked_ = nullptr, *bias_gradient_ = nullptr;
  Transfers gets_[2], puts_[2];
  TilePlace finished_{};  // what is left to put of the last tile
  Index finished_slot_ = 0;
  float* finished_rows_ = nullptr;
};

inline void gemm(const Job& job, const TileFunction& epilogue) {
  if (GemmSchedule::share_of(job).count > 0) GemmSchedule(job, epilogue).run();
}

}  // namespace imbrex::tile::sunway
