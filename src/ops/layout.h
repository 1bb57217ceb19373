// Turns tensors into the views that schedules take, and copies them when no view will do.
#pragma once

#include <vector>

#include "imbrex/ops.h"
#include "imbrex/tile/work.h"

namespace imbrex::ops {

tile::Shape shape_of(const Dims& sizes);

// Axes of size one get a stride of zero, so the view broadcasts. An absent tensor has no data.
tile::View view_of(const Tensor& tensor);
tile::View view_of(const Optional& tensor);

tile::Format format_of(const Tensor& tensor);
Index bytes_spanned(const Tensor& tensor);  // Counts from its first element to its last, with any gaps.

inline tile::AnyMatrix any_matrix(const Tensor& matrix) {
  return {matrix.data, matrix.strides[0], matrix.strides[1], format_of(matrix)};
}

// Sorts the axes before `end_axis` as operand `leader` has them in memory, and merges those that
// every operand steps through as one.
void simplify(tile::Work& work, int operands, int leader, int end_axis);

// The axes from `first` up to `end` as one, if the strides allow.
Optional merged(const Tensor& tensor, int first, int end);

inline bool has_dense_rows(const Tensor& tensor) {
  return tensor.rank() == 0 || tensor.sizes[-1] <= 1 || tensor.strides[-1] == 1;
}

inline bool is_contiguous(const Tensor& tensor) {
  const Optional flat = merged(tensor, 0, tensor.rank());
  return flat && has_dense_rows(*flat);
}

// Temporary tensors, and stand-ins for tensors whose layout or type does not suit.
class Staging {
 public:
  explicit Staging(const Context& context) : context_(context), temporaries_(context) {}

  // These make float32 on a CPU. A device is fastest on operands of one type, so there they make the type `beside`.
  Tensor empty(const Dims& sizes, DType beside = float32);
  Tensor filled(const Dims& sizes, float value, DType beside = float32);
  Tensor dense_copy(const Tensor& tensor, DType beside = float32);

  // A dense tensor that `finish` will copy to `out`, or sum into it if `sizes` is larger.
  Tensor stand_in(const Tensor& out, const Dims& sizes);

  // These widen to float32 the operands that a schedule takes in no other type.
  Tensor in_float(const Tensor& input);
  Tensor out_in_float(const Tensor& out) { return out.is_half() ? stand_in(out, out.sizes) : out; }

  // These widen to float32, unless the target converts by itself.
  Tensor for_schedule(const Tensor& input);
  Tensor from_schedule(const Tensor& out);

  // The axes from `first` up to `end` as one.
  Tensor merged_input(const Tensor& input, int first, int end);
  Tensor merged_output(const Tensor& out, int first, int end);

  // All the axes but the last as one.
  Tensor as_matrix(const Tensor& input) { return merged_input(input, 0, input.rank() - 1); }
  Tensor as_output_matrix(const Tensor& out) { return merged_output(out, 0, out.rank() - 1); }
  Optional as_matrix(const Optional& input) { return input ? as_matrix(*input) : Optional(); }
  Optional as_output_matrix(const Optional& out) { return out ? as_output_matrix(*out) : Optional(); }

  void finish();

  template <class T>
  T* take(Index count) {
    return temporaries_.take<T>(count);
  }

 private:
  bool converts_all_operands() const;

  const Context& context_;
  Temporaries temporaries_;
  std::vector<Pair<Tensor>> stand_ins_;
};

}  // namespace imbrex::ops
