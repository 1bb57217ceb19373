// Finds one head's matrices, whether its sequence is padded or packed.
#pragma once

#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

// Its queries and keys are numbered from its first real token.
class Head {
 public:
  Head() = default;

  // A number past the last head, which only a prefetch asks for, gives a head with no tokens.
  Head(const AttentionWork& work, Index head) : number(head) {
    for (int axis = row_axis - 1; head > 0 && axis >= 0; head /= work.scores.sizes[axis--])
      place_[axis] = head % work.scores.sizes[axis];
    if (number >= work.scores.batch()) return;
    if (work.sequences == nullptr) {
      queries = work.scores.rows(), keys = work.scores.columns();
    } else {
      const PackedSequence& sequence = work.sequences[number / work.heads];
      queries = keys = sequence.tokens.count;
      first_token = sequence.tokens.first, first_row_ = sequence.first_row;
    }
  }

  Index offset(const View& view) const {
    Index total = 0;
    for (int axis = 0; axis < row_axis; ++axis) total += place_[axis] * view.strides[axis];
    return total;
  }

  // Returns its part of a tensor that has a row for each query, or for each key.
  AnyMatrix rows(const View& view) const {
    const AnyMatrix first = AnyMatrix{view.data, view.row_stride(), 1, view.format}.from(first_row_, offset(view));
    return {first.data, view.row_stride(), view.column_stride(), view.format};
  }

  Matrix<float> statistics(const AttentionWork& work) const {
    return matrix<float>(work.statistics).from(0, first_row_);
  }

  // Returns its part of the mask or of the mask's gradient, which keep the padded shape.
  template <class T>
  Matrix<T> by_scores(const View& view) const {
    return matrix<T>(view).from(first_token, first_token);
  }

  Index number = -1, queries = 0, keys = 0;
  Index first_token = 0;  // It counts in the padded sequence.

 private:
  template <class T>
  Matrix<T> matrix(const View& view) const {
    return {static_cast<T*>(view.data) + offset(view), view.row_stride(), view.column_stride()};
  }

  Index place_[row_axis] = {};  // The head has an index along each axis of the batch.
  Index first_row_ = 0;
};

}  // namespace imbrex::tile::cpu
