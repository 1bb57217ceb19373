// Stops along a row of adjacent elements, and the kinds of pointer that they read and write through.
#pragma once

#include <algorithm>

#include "imbrex/tile/cpu/formats.h"
#include "imbrex/tile/cpu/vector_pair.h"
#include "imbrex/tile/element.h"
#include "imbrex/tile/view.h"

namespace imbrex::tile::cpu {

// An input that is read from memory once. Each load asks for what will be needed `ahead` elements on.
template <class T>
struct Input {
  const T* data;
  Index ahead;

  float operator[](Index column) const { return data[column]; }
};

// An output, or nothing if `data` is null. Streaming stores do not first read the lines that they fill.
template <class T>
struct Output {
  T* data;
  bool streams;
};

// Streaming pays when an output would have left the last-level cache before anything reads it.
inline bool should_stream(const Shape& shape, const View& view) {
  constexpr Index smallest = (16 << 20) / sizeof(float);
  if (shape.elements() < smallest || view.column_stride() != 1 || view.format != Format::float32) return false;
  for (int axis = 0; axis < column_axis; ++axis) {
    if (view.strides[axis] % line_floats != 0) return false;
  }
  return reinterpret_cast<std::uintptr_t>(view.data) % (line_floats * sizeof(float)) == 0;
}

inline int lanes_from(Index first, Index end) { return static_cast<int>(std::min<Index>(width, end - first)); }

template <bool Whole>
struct Cursor {
  using Floats = cpu::Floats;
  Index column;
  int count;  // of lanes inside the row

  template <class T>
  Floats load(const T* row) const {
    return Whole ? cpu::load(row + column) : load_first(row + column, count);
  }

  template <class T>
  Floats load(Input<T> row) const {
    prefetch(row.data, column + row.ahead);
    return load(row.data);
  }

  Bits load(Counter counter) const {
    return Bits::lane_numbers() * counter.step + (counter.first + static_cast<std::uint32_t>(column) * counter.step);
  }

  template <class T>
  void store(T* row, Floats x) const {
    Whole ? cpu::store(row + column, x) : store_first(row + column, x, count);
  }

  void store(Output<float> row, Floats x) const {
    if (Whole && row.streams) {
      isa::stream(row.data + column, x.raw);
    } else if (row.data != nullptr) {
      store(row.data, x);
    }
  }

  Floats inside_or(Floats x, float outside) const { return Whole ? x : where(first_lanes(count), x, outside); }
};

// Two whole vectors.
struct WideCursor : VectorPairCursor<Cursor<true>> {
  explicit WideCursor(Index column) : VectorPairCursor{{column, width}, {column + width, width}} {}

  using VectorPairCursor::load;
  using VectorPairCursor::store;

  template <class T>
  Floats load(Input<T> row) const {
    for (Index line = 0; line < Index{2} * width; line += line_floats)
      prefetch(row.data, low.column + row.ahead + line);
    return load(row.data);
  }

  void store(Output<float> row, Floats x) const {
    if (row.streams) return VectorPairCursor::store(Output<float>{row.data, true}, x);
    if (row.data != nullptr) store(row.data, x);
  }

  static Floats inside_or(Floats x, float /*outside*/) { return x; }
};

// Visits two vectors at a time where it can. It suits kernels' bodies, which take any lane type.
template <class Visit>
void for_each_wide_cursor(Index begin, Index end, Visit visit) {
  constexpr Index step = Index{2} * width;
  Index column = begin;
  for (; column + step <= end; column += step) visit(WideCursor(column));
  for (; column < end; column += width) visit(Cursor<false>{column, lanes_from(column, end)});
}

template <class Visit>
void for_each_cursor(Index begin, Index end, Visit visit) {
  Index column = begin;
  for (; column + width <= end; column += width) visit(Cursor<true>{column, width});
  if (column < end) visit(Cursor<false>{column, static_cast<int>(end - column)});
}

}  // namespace imbrex::tile::cpu
