// Hides a CPU's loads and stores behind the arithmetic that comes before them.
//
// A program moves whole blocks between its loops, so memory would otherwise be idle in those loops. The next run of an
// access, in a loop or in the next program, is expected as far from this one as this one is from the last.
// Stores are prefetched too. Streaming ones would all come at a program's end, where no arithmetic hides them.
#pragma once

#include "imbrex/tile/base.h"

namespace imbrex::triton {

constexpr int line_bytes = 64;  // of a cache

struct Rows {
  Index first, stride, bytes, count;  // `first` is an address, which need not be a valid one
};

class Prefetcher {
 public:
  static constexpr int most_accesses = 12;

  void expect(int access, Rows rows) {
    const Index step = rows.first - last_[access], distance = step < 0 ? -step : step;
    last_[access] = rows.first;
    if (rows.count == 1 && distance < rows.bytes) rows.bytes = distance;  // the rest is masked
    if (step == 0 || rows.bytes * rows.count > most_bytes) return;
    rows.first += step;
    expected_[access] = rows;
    waiting_ |= 1U << access;
    bytes_ += static_cast<float>(rows.bytes * rows.count);
    if (elements_ > 0x1p20F) bytes_ /= 2, elements_ /= 2;
    pace_ = bytes_ / elements_;
  }

  // Before the arithmetic on so many elements. Prefetches are spread evenly over it, since a burst would stall.
  void advance(int elements) {
    elements_ += static_cast<float>(elements);
    if (next_ >= end_ && !take_row()) return;
    const Index end = next_ + static_cast<Index>(pace_ * static_cast<float>(elements));
    do {
      __builtin_prefetch(reinterpret_cast<const void*>(next_), 0, 2);  // NOLINT(performance-no-int-to-ptr)
      next_ += line_bytes;
    } while (next_ < end && next_ < end_);
  }

  // Hands waiting rows over for another to prefetch.
  bool take(Rows& rows) {
    if (waiting_ == 0) return false;
    rows = expected_[__builtin_ctz(waiting_)];
    waiting_ &= waiting_ - 1;
    return true;
  }

 private:
  static constexpr Index most_bytes = 128 << 10;  // of one access, which have to wait in L2

  bool take_row() {
    if (rows_.count == 0 && !take(rows_)) return false;
    next_ = rows_.first;
    end_ = next_ + rows_.bytes;
    rows_.first += rows_.stride;
    --rows_.count;
    return true;
  }

  Index last_[most_accesses] = {};
  Rows expected_[most_accesses] = {};
  unsigned waiting_ = 0;  // a bit for each of those that has not been taken
  Rows rows_{};
  Index next_ = 0, end_ = 0;
  float bytes_ = 0, elements_ = 1, pace_ = 0;  // lately expected and computed, and their ratio
};

}  // namespace imbrex::triton
