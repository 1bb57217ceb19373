// Streams tiles of some operands through two buffers each.
#pragma once

#include "imbrex/tile/sunway/jobs.h"
#include "imbrex/tile/sunway/transfers.h"

namespace imbrex::tile::sunway {

struct TilePlace {
  Index entry;
  Span rows, columns;
};

// In LDM, rows are dense, so that a tile of whole rows is one transfer.
class Streamer {
 public:
  Streamer(const Shape& shape, bool double_buffers) : shape_(shape), double_buffers_(double_buffers) {}

  // A tile has at most `floats`. An operand with one element to a row says how many `words` that is.
  void add(Arena& arena, int number, const View& view, Role role, Index floats, Index words = 0) {
    if (view.data == nullptr) return;
    const bool writes = role == Role::out || role == Role::in_out || role == Role::per_row_out;
    const Index room = round_up(floats, width) + width;       // the last vector of a row may reach beyond it
    const Index apart = role == Role::per_column ? 0 : room;  // it never changes, so one buffer will do
    float* buffers = arena.take(room + apart);
    operands_[count_++] = {&view, number, role == Role::in_out || !writes, writes, words, {buffers, buffers + apart},
                           {}};
    updates_ |= role == Role::in_out;
  }

  // Calls compute(step, place, tiles), where `tiles` are by the operands' numbers.
  template <class Locate, class Compute>
  void run(Index steps, Locate locate, Compute compute) {
    const auto fetch_step = [&](Index step, int slot) { fetch(locate(step), slot); };
    pipeline(steps, double_buffers_, fetch_step, [&](Index step, int slot) {
      const TilePlace place = locate(step);
      gets_[slot].wait();
      puts_[slot].wait();
      compute(step, place, tiles_[slot]);
      put(place, slot);
    });
    for (Transfers& puts : puts_) puts.wait();
  }

 private:
  struct Operand {
    const View* view;
    int number;
    bool reads, writes;
    Index words;
    float* buffers[2];
    Pair<const float*> held[2];  // the ends of a row that all rows share, which need not be fetched again
  };

  Matrix<float> in_main_memory(const Operand& operand, const TilePlace& place) const {
    if (operand.words == 0)
      return operand.view->matrix<float>(shape_, place.entry).from(place.rows.first, place.columns.first);
    const Index stride = operand.view->row_stride(), offset = operand.view->offset(shape_, place.entry);
    return {static_cast<float*>(operand.view->data) + (offset + place.rows.first * stride) * operand.words,
            stride * operand.words, 1};
  }

  static Index columns_of(const Operand& operand, const TilePlace& place) {
    return operand.words > 0 ? operand.words : place.columns.count;
  }

  void fetch(const TilePlace& place, int slot) {
    if (place.rows.count <= 0 || place.columns.count <= 0) return;
    if (updates_ || !double_buffers_) puts_[slot].wait();
    for (int i = 0; i < count_; ++i) {
      Operand& operand = operands_[i];
      const Matrix<float> main = in_main_memory(operand, place);
      const Index columns = columns_of(operand, place);
      float* buffer = operand.buffers[slot];
      tiles_[slot][operand.number] =
          operand.writes ? Matrix<float>{buffer, columns, 1} : as_fetched(buffer, columns, main);
      Pair<const float*>& held = operand.held[buffer == operand.buffers[0] ? 0 : 1];
      if (!operand.reads || (held.first == main.data && held.second == main.at(0, columns))) continue;
      gets_[slot].get(buffer, columns, main, place.rows.count, columns);
      if (main.row_stride == 0 && !operand.writes) held = {main.data, main.at(0, columns)};
    }
  }

  void put(const TilePlace& place, int slot) {
    for (int i = 0; i < count_; ++i) {
      const Operand& operand = operands_[i];
      const Index columns = columns_of(operand, place);
      if (operand.writes && place.columns.count > 0)
        puts_[slot].put(in_main_memory(operand, place), operand.buffers[slot], columns, place.rows.count, columns);
    }
  }

  const Shape& shape_;
  bool double_buffers_, updates_ = false;
  Operand operands_[max_operands] = {};
  int count_ = 0;
  Matrix<float> tiles_[2][max_operands];
  Transfers gets_[2], puts_[2];
};

}  // namespace imbrex::tile::sunway
