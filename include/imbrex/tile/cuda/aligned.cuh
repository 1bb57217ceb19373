// Tiles are fetched in chunks. An operand that does not lie in such chunks is first copied so that it does.
#pragma once

#include "imbrex/tile/cuda/map.cuh"

namespace imbrex::tile::cuda {

struct Convert {
  using Operands = List<In<float>, Out<float>>;

  IMBREX_DEVICE void operator()(Strip x, Strip& y) const { y = x; }
};

// `view` has the batch of `shape`, with matrices of `rows` by `columns`.
inline View aligned(const Context& context, Temporaries& temporaries, const View& view, Shape shape, Index rows,
                    Index columns, Format format) {
  const bool suits = view.format == format && (view.column_stride() == 1 || columns == 1) && has_aligned_lines(view);
  if (suits || rows * columns == 0) return view;
  shape.sizes[row_axis] = rows;
  shape.sizes[column_axis] = columns;
  View copy{nullptr, {}, format};
  copy.strides[column_axis] = 1;
  Index elements = round_up(columns, strip_width);
  for (int axis = row_axis; axis >= 0; --axis) {
    if (view.strides[axis] == 0) {
      shape.sizes[axis] = 1;  // what is broadcast is copied once
    } else {
      copy.strides[axis] = std::exchange(elements, elements * shape.sizes[axis]);
    }
  }
  copy.data = temporaries.take<char>(elements * bytes_of(format));
  map(context, Convert{}, Work{shape, {view, copy}});
  return copy;
}

}  // namespace imbrex::tile::cuda
