// Fetches what a product will need next into L2, a line at a time between its multiply-adds. Hardware
// prefetchers lose short rows with long strides, and a burst of prefetches would stall the arithmetic.
#pragma once

#include "imbrex/tile/cpu/lanes.h"
#include "imbrex/tile/view.h"

namespace imbrex::tile::cpu {

class Prefetcher {
 public:
  // What is left of one row. A loop keeps it in registers.
  struct Run {
    std::uintptr_t next, end;
  };

  // Matrices are fetched in the reverse order of adding. It is only a hint, and may be ignored.
  void add(AnyMatrix matrix, Index rows, Index columns) {
    if (matrix.column_stride != 1) {
      matrix = matrix.transposed();
      std::swap(rows, columns);
    }
    if (matrix.column_stride != 1 || rows <= 0 || columns <= 0 || count_ == capacity) return;
    if (matrix.row_stride == columns) columns *= std::exchange(rows, 1);
    const auto bytes = static_cast<std::uintptr_t>(matrix.element_bytes());
    regions_[count_++] = {reinterpret_cast<std::uintptr_t>(matrix.data), matrix.row_stride * bytes, columns * bytes,
                          rows};
  }

  void add_bytes(const void* first, Index count) {
    add({const_cast<void*>(first), 0, 1}, 1, count / Index{sizeof(float)});
  }

  void clear() {
    run_ = {};
    count_ = 0;
  }

  Index lines_left() const {
    Index lines = 0;
    for (int i = 0; i < count_; ++i)
      lines += regions_[i].rows * static_cast<Index>((regions_[i].length - 1) / line + 1);
    return lines;
  }

  Run resume() const { return run_; }
  void pause(Run run) { run_ = run; }

  void step(Run& run) {
    if (run.next >= run.end) {
      if (count_ == 0) return;
      Region& region = regions_[count_ - 1];
      run = {region.row & ~(line - 1), region.row + region.length};
      region.row += region.stride;
      if (--region.rows == 0) --count_;
    }
    __builtin_prefetch(reinterpret_cast<const void*>(run.next), 0, 2);  // NOLINT(performance-no-int-to-ptr)
    run.next += line;
  }

  // Takes several steps, for a loop that has other work between its calls.
  void fetch(Index lines) {
    Run run = run_;
    for (; lines > 0; --lines) step(run);
    run_ = run;
  }

 private:
  static constexpr std::uintptr_t line = line_floats * sizeof(float);
  static constexpr int capacity = 16;

  struct Region {
    std::uintptr_t row, stride, length;
    Index rows;
  };

  Run run_{};
  int count_ = 0;
  Region regions_[capacity];
};

}  // namespace imbrex::tile::cpu
