// Moves a tile between memory of any strides and a dense buffer.
#pragma once

#include <algorithm>

#include "imbrex/tile/cpu/cursor.h"
#include "imbrex/tile/cpu/shuffle.h"

namespace imbrex::tile::cpu {

// Reads `rows` by `columns` elements whose columns are adjacent, at most `width` each way, as a
// transposed square that is padded with zeros.
template <class T>
void load_transposed(Matrix<const T> from, int rows, int columns, Floats (&square)[width]) {
  if (rows == width && columns == width) {
#pragma GCC unroll 16
    for (int row = 0; row < width; ++row) square[row] = load(from.at(row, 0));
  } else {
#pragma GCC unroll 16
    for (int row = 0; row < width; ++row) square[row] = row < rows ? load_first(from.at(row, 0), columns) : Floats(0.F);
  }
  transpose(square);
}

template <class T>
void stage_transposing(Matrix<const T> from, Index rows, Index columns, float* to, Index to_stride) {
  for (Index column = 0; column < columns; column += width) {
    for (Index row = 0; row < rows; row += width) {
      const int count = lanes_from(row, rows);
      Floats square[width];
      load_transposed(from.from(row, column).transposed(), lanes_from(column, columns), count, square);
#pragma GCC unroll 16
      for (int i = 0; i < width; ++i) {
        if (i < count) store(to + (row + i) * to_stride + column, square[i]);
      }
    }
  }
}

// 16-bit operands are converted between a body's runs, in which memory would otherwise be idle.
template <class T>
void prefetch_next_tile(const T* element) {
  if constexpr (sizeof(T) == 2) prefetch(element, 2048);
}

// Fills whole vectors of `to`, with zeros past the last column.
template <class T>
[[gnu::noinline]] IMBREX_FLATTEN void stage(Matrix<const T> from, Index rows, Index columns, float* to,
                                            Index to_stride) {
  if (from.column_stride == 1) {
    for (Index row = 0; row < rows; ++row) {
      for_each_cursor(0, columns, [&](auto at) {
        prefetch_next_tile(from.at(row, at.column));
        store(to + row * to_stride + at.column, at.load(from.at(row, 0)));
      });
    }
  } else if (from.column_stride == 0) {
    for (Index row = 0; row < rows; ++row) {
      const Floats value = static_cast<float>(*from.at(row, 0));
      for_each_cursor(0, columns, [&](auto at) { store(to + row * to_stride + at.column, at.inside_or(value, 0.F)); });
    }
  } else if (from.row_stride == 1) {
    stage_transposing(from, rows, columns, to, to_stride);
  } else {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < round_up(columns, width); ++column) {
        to[row * to_stride + column] = column < columns ? static_cast<float>(*from.at(row, column)) : 0.F;
      }
    }
  }
}

// Writes exactly `rows` by `columns` elements.
template <class T>
[[gnu::noinline]] IMBREX_FLATTEN void unstage(const float* from, Index from_stride, Index rows, Index columns,
                                              Matrix<T> to) {
  const Matrix<const float> tile{from, from_stride, 1};
  if (to.column_stride == 1) {
    for (Index row = 0; row < rows; ++row) {
      constexpr Index step = Index{2} * width;
      const Index rest_begins = columns / step * step;
      for (Index column = 0; column < rest_begins; column += step) {
        prefetch_next_tile(to.at(row, column));
        const WideCursor at(column);
        at.store(to.at(row, 0), at.load(tile.at(row, 0)));
      }
      for_each_cursor(rest_begins, columns, [&](auto at) { at.store(to.at(row, 0), at.load(tile.at(row, 0))); });
    }
  } else if (to.row_stride == 1) {
    for (Index column = 0; column < columns; column += width) {
      for_each_cursor(0, rows, [&](auto at) {
        const int count = lanes_from(column, columns);
        Floats square[width];
        load_transposed(tile.from(at.column, column), at.count, count, square);
#pragma GCC unroll 16
        for (int i = 0; i < width; ++i) {
          if (i < count) at.store(to.at(0, column + i), square[i]);
        }
      });
    }
  } else {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; ++column) store_first(to.at(row, column), *tile.at(row, column), 1);
    }
  }
}

inline void stage(AnyMatrix from, Index rows, Index columns, float* to, Index to_stride) {
  with_elements(from, [&](auto matrix) {
    stage<std::remove_pointer_t<decltype(matrix.data)>>(matrix, rows, columns, to, to_stride);
  });
}

inline void unstage(const float* from, Index from_stride, Index rows, Index columns, AnyMatrix to) {
  with_elements(to, [&](auto matrix) { unstage(from, from_stride, rows, columns, matrix); });
}

}  // namespace imbrex::tile::cpu
