// Padding leaves rows of zeros in a gradient, and ignored labels leave rows with no loss. Products skip them.
#pragma once

#include "ops/layout.h"
#include "targets/target.h"

namespace imbrex::ops {

// Presents matrices with only some of their rows. On a device it keeps all, since counting them would mean waiting.
class LiveRows {
 public:
  // `is_live(row)` chooses among `total` rows.
  template <class IsLive>
  LiveRows(const Context& context, Index total, IsLive is_live) : context_(context), staging_(context), total_(total) {
    if (!has_device_memory(context)) choose(is_live);
  }

  // The rows of `gradient` that are not all zero. If skipping the others would save less than it costs,
  // all are kept, unless that would let an infinity or NaN in `factor` into the result.
  LiveRows(const Context& context, const Tensor& gradient, const Optional& factor)
      : LiveRows(context, std::vector{gradient}, factor ? std::vector{*factor} : std::vector<Tensor>()) {}

  // Keeps the rows that are not all zero in at least one of the `gradients`.
  LiveRows(const Context& context, const std::vector<Tensor>& gradients, const std::vector<Tensor>& factors);

  Index count() const { return count_; }
  Index row(Index number) const { return live_[number]; }

  Tensor input(const Tensor& matrix);
  Tensor output(const Tensor& matrix);  // `finish` gives it zeros in the other rows
  Tensor empty(Index columns, DType beside = float32) { return staging_.empty({count_, columns}, beside); }
  bool skips() const { return count_ < total_; }
  void finish();

 private:
  template <class IsLive>
  void choose(IsLive is_live) {
    live_ = staging_.take<Index>(total_);
    places_ = staging_.take<Index>(total_);
    Index dead = total_;
    count_ = 0;
    for (Index row = 0; row < total_; ++row) {
      places_[row] = is_live(row) ? count_ : -1;
      live_[places_[row] >= 0 ? count_++ : --dead] = row;
    }
  }

  bool dead_rows_are_finite(const Tensor& matrix);

  const Context& context_;
  Staging staging_;
  Index total_, count_ = total_;
  Index* live_ = nullptr;    // the live rows in order, and after them the others
  Index* places_ = nullptr;  // of each row among the live ones, or -1
  std::vector<Pair<Tensor>> outputs_;
};

}  // namespace imbrex::ops
