// Reads and writes the rows of a head's queries, keys and values, in any format and layout.
#pragma once

#include "imbrex/tile/cpu/attention/strip_walk.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu {

// Says whether the rows of a view or a matrix can be read and written in whole vectors of a format.
inline bool has_whole_vectors(AnyMatrix matrix, Index size, Format format = Format::float32) {
  return matrix.format == format && matrix.column_stride == 1 && size % width == 0;
}

inline bool has_whole_vectors(const View& view, Index size) {
  return has_whole_vectors({view.data, view.row_stride(), view.column_stride(), view.format}, size);
}

// Remembers which rows were prepared last, since a group of heads shares its keys and values.
class LastRows {
 public:
  bool is_repeated(AnyMatrix from, Index rows) {
    const bool is_same = from.data == data_ && rows == rows_;
    data_ = from.data, rows_ = rows;
    return is_same;
  }

 private:
  const void* data_ = nullptr;
  Index rows_ = -1;
};

inline Matrix<const float> copy_rows(AnyMatrix from, Index rows, Index size, Matrix<float> buffer) {
  stage(from, rows, size, buffer.data, buffer.row_stride);
  return buffer;
}

// Returns the rows as whole vectors of floats: where they lie if that will do, and otherwise in `buffer`.
inline Matrix<const float> in_whole_vectors(AnyMatrix from, Index rows, Index size, Matrix<float> buffer) {
  return has_whole_vectors(from, size) ? from.as<const float>() : copy_rows(from, rows, size, buffer);
}

inline void clear_rows(Matrix<float> rows, Index count, Index size) {
  const Index floats = round_up(size, width);
  if (rows.row_stride == floats) return static_cast<void>(std::fill_n(rows.data, count * floats, 0.F));
  for (Index row = 0; row < count; ++row) std::fill_n(rows.at(row, 0), floats, 0.F);
}

// Gives each row of whole vectors a lane of a tile, and the lanes after the last one zeros.
template <class Change>
[[gnu::noinline]] IMBREX_FLATTEN void transpose_to_tile(Matrix<const float> from, Index rows, Index size, float* tile,
                                                        Change change) {
  for (Index lane = 0; lane < rows; lane += width) {
    const Index count = rows - lane;
    for (Index column = 0; column < size; column += width) {
      const float* first = from.data + lane * from.row_stride + column;
      Floats square[width];
      unrolled<width>([&](auto i) { square[i] = i < count ? change(load(first + i * from.row_stride)) : Floats(0.F); });
      transpose(square);
      unrolled<width>([&](auto i) { store(tile + (column + i) * tile_stride + lane, square[i]); });
    }
  }
}

inline void transpose_to_tile(Matrix<const float> from, Index rows, Index size, float* tile) {
  transpose_to_tile(from, rows, size, tile, [](Floats x) { return x; });
}

// Returns in lane i the sum of the lanes of `vector_of(i)`, or zero from `count` on. All add in the same order.
template <int Rows = width, class VectorOf>
Floats sums_of_lanes(Index count, VectorOf vector_of, Index first = 0) {
  if constexpr (Rows == 1) {
    return first < count ? vector_of(first) : Floats(0.F);
  } else {
    const Floats low = sums_of_lanes<Rows / 2>(count, vector_of, first);
    const Floats high = sums_of_lanes<Rows / 2>(count, vector_of, first + Rows / 2);
    return shuffle<ZipBlocks<Rows / 2, 0>>(low, high) + shuffle<ZipBlocks<Rows / 2, 1>>(low, high);
  }
}

// Multiplies each row by `factor_of(row)` as it writes it. Returns whether all were finite. `to` may be `sums`, whose
// rows have whole vectors.
template <class FactorOf>
[[gnu::noinline]] IMBREX_FLATTEN bool write_rows(Matrix<float> sums, Index rows, Index size, AnyMatrix to,
                                                 FactorOf factor_of) {
  Bits flags = 0U;
  const auto write = [&](auto matrix) {
    for (Index row = 0; row < rows; ++row) {
      const Floats factor = factor_of(row);
      for_each_cursor(0, size, [&](auto at) {
        const Floats x = at.inside_or(load(sums.data + row * sums.row_stride + at.column), 0.F);
        flags = flags | to_bits(x * 0.F);  // Only a NaN has bits beside its sign.
        at.store(matrix.at(row, 0), x * factor);
      });
    }
  };
  if (to.column_stride == 1) {
    with_elements(to, write);
  } else {
    write(sums);
    unstage(sums.data, sums.row_stride, rows, size, to);
  }
  return fold_lanes(SumFold{}, from_bits(flags)) == 0;
}

}  // namespace imbrex::tile::cpu
