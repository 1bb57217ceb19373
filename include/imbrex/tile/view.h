// Strided memory as schedules see it.
//
// Every shape has `max_rank` axes, padded in front with ones: a batch of matrices whose rows and
// columns are the last two axes. A stride of zero broadcasts.
#pragma once

#include <type_traits>

#include "imbrex/tile/base.h"

namespace imbrex::tile {

constexpr int max_rank = 8;
constexpr int row_axis = max_rank - 2;
constexpr int column_axis = max_rank - 1;

struct Span {
  Index first, count;

  IMBREX_KERNEL Index end() const { return first + count; }
};

struct Shape {
  Index sizes[max_rank] = {1, 1, 1, 1, 1, 1, 1, 1};

  IMBREX_KERNEL Index rows() const { return sizes[row_axis]; }
  IMBREX_KERNEL Index columns() const { return sizes[column_axis]; }
  IMBREX_KERNEL Index elements() const { return batch() * rows() * columns(); }

  IMBREX_KERNEL Index batch() const {
    Index count = 1;
    for (int axis = 0; axis < row_axis; ++axis) count *= sizes[axis];
    return count;
  }
};

template <class T>
struct Matrix {
  T* data = nullptr;
  Index row_stride = 0, column_stride = 0;  // so that an absent matrix stays null wherever it is entered

  IMBREX_KERNEL T* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
  IMBREX_KERNEL Matrix from(Index row, Index column) const { return {at(row, column), row_stride, column_stride}; }
  IMBREX_KERNEL Matrix transposed() const { return {data, column_stride, row_stride}; }

  template <class U, class = std::enable_if_t<std::is_same_v<U, const T>>>
  IMBREX_KERNEL operator Matrix<U>() const {
    return {data, row_stride, column_stride};
  }
};

// How a floating-point operand is stored. Arithmetic is always in float, and schedules convert as they stage.
enum class Format : std::uint8_t { float32, bfloat16, float16 };

// A matrix whose format is known only at run time.
struct AnyMatrix {
  void* data = nullptr;
  Index row_stride = 0, column_stride = 0;
  Format format = Format::float32;

  IMBREX_KERNEL bool is_float() const { return format == Format::float32; }
  IMBREX_KERNEL Index element_bytes() const { return is_float() ? 4 : 2; }
  IMBREX_KERNEL AnyMatrix transposed() const { return {data, column_stride, row_stride, format}; }

  IMBREX_KERNEL AnyMatrix from(Index row, Index column) const {
    const Index offset = (row * row_stride + column * column_stride) * element_bytes();
    return {static_cast<char*>(data) + offset, row_stride, column_stride, format};
  }

  template <class T>
  IMBREX_KERNEL Matrix<T> as() const {
    return {static_cast<T*>(data), row_stride, column_stride};
  }
};

struct View {
  void* data = nullptr;
  Index strides[max_rank] = {};  // in elements
  Format format = Format::float32;
  Index bytes = 0;  // from its first element to its last, for targets that check each access

  IMBREX_KERNEL Index row_stride() const { return strides[row_axis]; }
  IMBREX_KERNEL Index column_stride() const { return strides[column_axis]; }

  // Where matrix number `entry` of the batch starts.
  IMBREX_KERNEL Index offset(const Shape& shape, Index entry) const {
    Index total = 0;
    for (int axis = row_axis - 1; entry > 0 && axis >= 0; --axis) {
      total += entry % shape.sizes[axis] * strides[axis];
      entry /= shape.sizes[axis];
    }
    return total;
  }

  // The view must broadcast over the whole batch or over none of it.
  IMBREX_KERNEL Index distinct_matrices(const Shape& shape) const {
    return offset(shape, shape.batch() - 1) == 0 ? 1 : shape.batch();
  }

  template <class T>
  IMBREX_KERNEL Matrix<T> matrix(const Shape& shape, Index entry) const {
    if (data == nullptr) return {};
    return {static_cast<T*>(data) + offset(shape, entry), row_stride(), column_stride()};
  }

  IMBREX_KERNEL AnyMatrix any_matrix(const Shape& shape, Index entry) const {
    if (data == nullptr) return {};
    return {AnyMatrix{data, 0, 1, format}.from(0, offset(shape, entry)).data, row_stride(), column_stride(), format};
  }
};

}  // namespace imbrex::tile
