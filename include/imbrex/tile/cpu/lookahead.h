// Fetches what a product will need next into L2, a line at a time between its multiply-adds. Hardware
// prefetchers lose short rows with long strides, and a burst of prefetches would stall the arithmetic.
#pragma once

#include "imbrex/tile/cpu/lanes.h"
#include "imbrex/tile/view.h"

namespace imbrex::tile::cpu {

class Lookahead {
 public:
  // Matrices are fetched in the reverse order of adding. It is only a hint, and may be ignored.
  void add(Matrix<const float> matrix, Index rows, Index columns) {
    if (matrix.column_stride != 1) {
      matrix = matrix.transposed();
      std::swap(rows, columns);
    }
    if (matrix.column_stride != 1 || rows <= 0 || columns <= 0 || waiting_ == capacity) return;
    if (current_.rows > 0) later_[waiting_++] = current_;
    const auto start = reinterpret_cast<std::uintptr_t>(matrix.data);
    current_ = {start, start, matrix.row_stride * sizeof(float), columns * sizeof(float), rows};
  }

  void step() {
    Region& region = current_;
    if (region.rows == 0) return;
    __builtin_prefetch(reinterpret_cast<const void*>(region.next), 0, 2);  // NOLINT(performance-no-int-to-ptr)
    region.next = (region.next | (line_floats * sizeof(float) - 1)) + 1;
    if (region.next < region.row + region.length) return;
    region.next = region.row += region.stride;
    if (--region.rows == 0 && waiting_ > 0) region = later_[--waiting_];
  }

 private:
  static constexpr int capacity = 12;

  struct Region {
    std::uintptr_t row, next, stride, length;
    Index rows;
  };

  Region current_{};
  Region later_[capacity];
  int waiting_ = 0;
};

}  // namespace imbrex::tile::cpu
