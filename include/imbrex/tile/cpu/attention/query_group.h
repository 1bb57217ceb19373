// Finds the queries that share one head of keys and values, and the keys that their mask leaves visible.
#pragma once

#include "imbrex/tile/cpu/attention/block_mask.h"
#include "imbrex/tile/cpu/rows/row_walk.h"

namespace imbrex::tile::cpu {

// Has a row for each query of each head in the group. The heads lie along the last axis of the batch.
class QueryGroup {
 public:
  static Index heads_in(const AttentionWork& work) {
    const bool is_shared = work.key.strides[head_axis] == 0 && work.value.strides[head_axis] == 0;
    return is_shared ? work.scores.sizes[head_axis] : 1;
  }

  QueryGroup(const AttentionWork& work, Index number)
      : work_(&work), heads_(heads_in(work)), first_(work, number * heads_) {}

  AnyMatrix keys() const { return first_.rows(work_->key); }
  AnyMatrix values() const { return first_.rows(work_->value); }

  // Calls visit(first row, matrix) with each head's part of a tensor that has a row for each query.
  template <class Visit>
  void for_each_head(const View& view, Visit visit) const {
    AnyMatrix part = first_.rows(view);
    for (Index head = 0; head < heads_; ++head) {
      visit(head * first_.queries, part);
      part.data = static_cast<char*>(part.data) + view.strides[head_axis] * part.element_bytes();
    }
  }

  // Calls visit(row, the row's mask), with flags or with floats.
  template <class T, class Visit>
  void for_each_mask_row(Visit visit) const {
    const Matrix<const T> mask = first_.by_scores<const T>(work_->mask);
    for (Index head = 0; head < heads_; ++head) {
      for (Index query = 0; query < first_.queries; ++query) {
        const T* start = mask.at(query, 0) + head * work_->mask.strides[head_axis];
        visit(head * first_.queries + query, Matrix<const T>{start, 0, mask.column_stride});
      }
    }
  }

  // Drops the keys at both ends that the mask hides from every row. It takes each row to have an ordinary score.
  template <class Body>
  Span visible_among(Span keys) const {
    if (work_->mask_kind == MaskKind::none) return keys;
    return work_->mask_kind == MaskKind::boolean ? trimmed<Body, std::uint8_t>(keys) : trimmed<Body, float>(keys);
  }

  bool has_mask_of(const QueryGroup& other) const {
    return first_.offset(work_->mask) == other.first_.offset(work_->mask);
  }

 private:
  static constexpr int head_axis = row_axis - 1;

  template <class Body, class T>
  Span trimmed(Span keys) const {
    Span visible{keys.first, 0};
    const T* last_row = nullptr;
    for_each_mask_row<T>([&](Index /*row*/, Matrix<const T> mask) {
      if (visible.count == keys.count || std::exchange(last_row, mask.data) == mask.data) return;
      visible = hull(visible, trimmed<Body>(mask, keys));
    });
    return visible;
  }

  // Long hidden runs go in long steps, so a static cache's empty part costs little.
  template <class Body, class T>
  static Span trimmed(Matrix<const T> mask, Span keys) {
    Index first = keys.first, end = keys.end();
    for (const Index step : {Index{256}, Index{16}, Index{1}}) {
      if (step > 1 && mask.column_stride != 1) continue;
      while (first + step <= end && hides_all<Body>(mask.at(0, end - step), step)) end -= step;
      while (first + step <= end && hides_all<Body>(mask.at(0, first), step)) first += step;
    }
    return span_between(first, end);
  }

  template <class Body>
  static bool hides_all(const std::uint8_t* flags, Index count) {
    return flags[0] == 0 && std::memcmp(flags, flags + 1, count - 1) == 0;
  }

  template <class Body>
  static bool hides_all(const float* bias, Index count) {
    return bias[0] < Body::least_ordinary_score && Body::count_live(make_row(RowWalk{count}, bias), 0.F) == 0;
  }

  const AttentionWork* work_;
  Index heads_;
  Head first_;
};

}  // namespace imbrex::tile::cpu
