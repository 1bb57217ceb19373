// DMA between main memory and LDM, for any strides.
#pragma once

#include <climits>

#include "imbrex/tile/sunway/ldm.h"

namespace imbrex::tile::sunway {

// How `Transfers::get` leaves a matrix: what is broadcast is fetched once.
inline Matrix<float> as_fetched(float* buffer, Index stride, Matrix<const float> from) {
  return {buffer, from.row_stride == 0 ? 0 : stride, from.column_stride == 0 ? 0 : 1};
}

// A reply word, and the transfers that it counts. Rows in LDM are `stride` apart.
class Transfers {
 public:
  Transfers() = default;
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;

  Matrix<float> get(float* buffer, Index stride, Matrix<const float> from, Index rows, Index columns) {
    if (rows > 0 && columns > 0) {
      move(true, buffer, stride, {const_cast<float*>(from.data), from.row_stride, from.column_stride},
           from.row_stride == 0 ? 1 : rows, from.column_stride == 0 ? 1 : columns);
    }
    return as_fetched(buffer, stride, from);
  }

  void put(Matrix<float> to, float* buffer, Index stride, Index rows, Index columns) {
    if (rows > 0 && columns > 0) move(false, buffer, stride, to, rows, columns);
  }

  void wait() { CRTS_dma_wait_value(&replies_, issued_); }

 private:
  void move(bool gets, float* buffer, Index stride, Matrix<float> main, Index rows, Index columns) {
    const bool is_adjacent = main.column_stride == 1 || columns == 1;
    if (is_adjacent && stride == columns) return move_blocks(gets, buffer, main.data, rows, columns, main.row_stride);
    for (Index row = 0; row < rows; ++row)
      move_blocks(gets, buffer + row * stride, main.at(row, 0), columns, 1, main.column_stride);
  }

  // `count` blocks of `length` floats, which are dense in LDM and `distance` apart in main memory.
  void move_blocks(bool gets, float* ldm, float* main, Index count, Index length, Index distance) {
    constexpr Index word = sizeof(float);
    const Index gap = count == 1 ? 0 : (distance - length) * word;
    if (gap < 0 || gap > INT_MAX) {
      for (Index i = 0; i < count; ++i) move_blocks(gets, ldm + i * length, main + i * distance, 1, length, 0);
      return;
    }
    const auto bytes = static_cast<int>(count * length * word), block = static_cast<int>(length * word);
    ++issued_;
    if (gap == 0) {
      gets ? CRTS_dma_iget(ldm, main, bytes, &replies_) : CRTS_dma_iput(main, ldm, bytes, &replies_);
    } else {
      gets ? CRTS_dma_iget_stride(ldm, main, bytes, block, static_cast<int>(gap), &replies_)
           : CRTS_dma_iput_stride(main, ldm, bytes, block, static_cast<int>(gap), &replies_);
    }
  }

  crts_rply_t replies_ = 0;
  int issued_ = 0;
};

// Calls use(step, slot) after fetch(step, slot), with the next step's fetch under way if there are two buffers.
template <class Fetch, class Use>
void pipeline(Index steps, bool double_buffers, Fetch fetch, Use use) {
  for (Index step = 0; step < steps; ++step) {
    const int slot = double_buffers ? static_cast<int>(step % 2) : 0;
    if (step == 0 || !double_buffers) fetch(step, slot);
    if (double_buffers && step + 1 < steps) fetch(step + 1, 1 - slot);
    use(step, slot);
  }
}

}  // namespace imbrex::tile::sunway
