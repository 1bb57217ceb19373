// Two pieces of a row that lies in main memory: the one that a pass is in, and the next.
#pragma once

#include "imbrex/tile/sunway/jobs.h"
#include "imbrex/tile/sunway/transfers.h"

namespace imbrex::tile::sunway {

// It moves only when a pass touches it, so a pass costs just the operands that it uses.
class Window {
 public:
  void open(Arena& arena, Index length, bool double_buffers) {
    length_ = length;
    double_buffers_ = double_buffers;
    float* buffers = arena.take(2 * size + width);
    halves_[0].buffer = buffers;
    halves_[1].buffer = buffers + size;
  }

  // A pass that writes a piece without reading it must write all of it.
  float* enter(float* row, Index column, bool writes) {
    const Index number = column / size, first = number * size;
    Half& half = halves_[number % 2];
    if (row + first != current_) {
      Half& other = halves_[1 - number % 2];
      current_ = row + first;
      start_writing(other);
      if (!double_buffers_) other.transfers.wait();
      hold(half, row, first, !writes);
      if (!writes && double_buffers_ && first + size < length_) hold(other, row, first + size, true);
      half.transfers.wait();
    }
    half.is_dirty |= writes;
    return half.buffer + (column - first);
  }

  void finish() {
    for (Half& half : halves_) start_writing(half);
    for (Half& half : halves_) half.transfers.wait();
  }

 private:
  static constexpr Index size = RowsPlan::window_floats;

  struct Half {
    float *buffer = nullptr, *source = nullptr;
    Index count = 0;
    bool is_dirty = false;
    Transfers transfers;
  };

  static void start_writing(Half& half) {
    if (half.is_dirty) half.transfers.put({half.source, 0, 1}, half.buffer, half.count, 1, half.count);
    half.is_dirty = false;
  }

  void hold(Half& half, float* row, Index first, bool fetches) const {
    if (half.source == row + first) return;
    start_writing(half);
    half.transfers.wait();
    half.source = row + first;
    half.count = std::min(size, length_ - first);
    if (fetches) half.transfers.get(half.buffer, half.count, {half.source, 0, 1}, 1, half.count);
  }

  Half halves_[2];
  const float* current_ = nullptr;
  Index length_ = 0;
  bool double_buffers_ = true;
};

}  // namespace imbrex::tile::sunway
