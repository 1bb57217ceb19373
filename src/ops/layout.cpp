#include "ops/layout.h"

#include <algorithm>
#include <limits>

#include "ops/launch.h"

namespace imbrex::ops {

tile::Shape shape_of(const Dims& sizes) {
  tile::Shape shape;
  std::copy(sizes.begin(), sizes.end(), shape.sizes + max_rank - sizes.rank());
  return shape;
}

tile::Format format_of(const Tensor& tensor) {
  if (!tensor.is_half()) return tile::Format::float32;
  return tensor.dtype == bfloat16 ? tile::Format::bfloat16 : tile::Format::float16;
}

Index bytes_spanned(const Tensor& tensor) {
  if (tensor.elements() == 0) return 0;
  Index last = 0;
  for (int axis = 0; axis < tensor.rank(); ++axis) last += (tensor.sizes[axis] - 1) * tensor.strides[axis];
  return (last + 1) * (tensor.dtype.bits / 8);
}

tile::View view_of(const Tensor& tensor) {
  tile::View view{tensor.data, {}};
  view.format = format_of(tensor);
  view.bytes = bytes_spanned(tensor);
  for (int axis = -tensor.rank(); axis < 0; ++axis)
    view.strides[max_rank + axis] = tensor.sizes[axis] == 1 ? 0 : tensor.strides[axis];
  return view;
}

tile::View view_of(const Optional& tensor) { return tensor ? view_of(*tensor) : tile::View{}; }

void simplify(tile::Work& work, int operands, int leader, int end_axis) {
  const tile::Work before = work;
  const auto step = [&](int axis) {
    const Index stride = before.operands[leader].strides[axis];
    return stride == 0 ? std::numeric_limits<Index>::max() : stride;
  };
  int inner_first[max_rank], count = 0;
  for (int axis = end_axis - 1; axis >= 0; --axis) {
    work.shape.sizes[axis] = 1;
    for (int i = 0; i < operands; ++i) work.operands[i].strides[axis] = 0;
    if (before.shape.sizes[axis] == 1) continue;
    int place = count++;
    for (; place > 0 && step(inner_first[place - 1]) > step(axis); --place) inner_first[place] = inner_first[place - 1];
    inner_first[place] = axis;
  }

  int to = end_axis;
  for (int number = 0; number < count; ++number) {
    const int axis = inner_first[number];
    bool continues = to < end_axis;
    for (int i = 0; continues && i < operands; ++i) {
      continues = before.operands[i].strides[axis] == work.operands[i].strides[to] * work.shape.sizes[to];
    }
    if (!continues) {
      --to;
      for (int i = 0; i < operands; ++i) work.operands[i].strides[to] = before.operands[i].strides[axis];
    }
    work.shape.sizes[to] *= before.shape.sizes[axis];
  }
}

Optional merged(const Tensor& tensor, int first, int end) {
  Tensor view = tensor;
  Index size = 1, stride = 1;
  for (int axis = end - 1; axis >= first; --axis) {
    const Index outer_size = view.sizes.remove(axis), outer_stride = view.strides.remove(axis);
    if (size == 1) {
      stride = outer_stride;
    } else if (outer_size != 1 && outer_stride != stride * size && tensor.elements() > 0) {
      return {};
    }
    size *= outer_size;
  }
  view.sizes.insert(first, size);
  view.strides.insert(first, stride);
  return view;
}

bool Staging::converts_all_operands() const { return target_of(context_).traits.converts_all_operands; }

Tensor Staging::empty(const Dims& sizes, DType beside) {
  const DType type = converts_all_operands() ? beside : float32;
  return Tensor::dense(temporaries_.take<char>(sizes.product() * (type.bits / 8)), sizes, type);
}

Tensor Staging::filled(const Dims& sizes, float value, DType beside) {
  const Tensor tensor = empty(sizes, beside);
  // A norm fills one row for each call, which takes less time than a kernel's launch.
  constexpr Index longest_row = 16 << 10;
  if (target_of(context_).traits.has_cpu_kernels && tensor.elements() <= longest_row) {
    std::fill_n(static_cast<float*>(tensor.data), tensor.elements(), value);
  } else {
    fill(context_, tensor, value);
  }
  return tensor;
}

Tensor Staging::dense_copy(const Tensor& tensor, DType beside) {
  const Tensor dense = empty(tensor.sizes, beside);
  copy(context_, tensor, dense);
  return dense;
}

Tensor Staging::in_float(const Tensor& input) {
  if (!input.is_half()) return input;
  Tensor distinct = input;  // a broadcast axis is converted once
  for (int axis = 0; axis < input.rank(); ++axis) {
    if (input.strides[axis] == 0) distinct.sizes[axis] = std::min<Index>(1, input.sizes[axis]);
  }
  Tensor converted = dense_copy(distinct);
  for (int axis = 0; axis < input.rank(); ++axis) converted.strides[axis] *= input.strides[axis] == 0 ? 0 : 1;
  converted.sizes = input.sizes;
  return converted;
}

Tensor Staging::for_schedule(const Tensor& input) { return converts_all_operands() ? input : in_float(input); }
Tensor Staging::from_schedule(const Tensor& out) { return converts_all_operands() ? out : out_in_float(out); }

Tensor Staging::stand_in(const Tensor& out, const Dims& sizes) {
  stand_ins_.push_back({empty(sizes), out});
  return stand_ins_.back().first;
}

Tensor Staging::merged_input(const Tensor& input, int first, int end) {
  const Optional view = merged(input, first, end);
  return view ? *view : merged(dense_copy(input, input.dtype), first, end).value();
}

Tensor Staging::merged_output(const Tensor& out, int first, int end) {
  const Optional view = merged(out, first, end);
  return view ? *view : merged(stand_in(out, out.sizes), first, end).value();
}

void Staging::finish() {
  for (; !stand_ins_.empty(); stand_ins_.pop_back()) sum(context_, stand_ins_.back().first, stand_ins_.back().second);
}

}  // namespace imbrex::ops
