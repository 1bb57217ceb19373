// Stops along a row of adjacent elements, and the kinds of pointer that they read and write through.
#pragma once

#include <algorithm>

#include "imbrex/tile/cpu/formats.h"
#include "imbrex/tile/cpu/vector_pair.h"
#include "imbrex/tile/element.h"
#include "imbrex/tile/operands.h"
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

// The next two hold float32 or bfloat16. A body converts them in its registers, so memory stays busy during its
// arithmetic. It branches on the format at each load and store, and so one compiled body serves any mixture.
struct MixedInput {
  const void* data;
  Index ahead;
  bool is_bfloat16;

  Input<float> floats() const { return {static_cast<const float*>(data), ahead}; }
  Input<BFloat16> halves() const { return {static_cast<const BFloat16*>(data), ahead}; }
  float operator[](Index column) const {
    return is_bfloat16 ? static_cast<float>(halves().data[column]) : floats()[column];
  }
};

struct MixedOutput {
  void* data;
  bool streams, is_bfloat16;

  Output<float> floats() const { return {static_cast<float*>(data), streams}; }
  BFloat16* halves() const { return static_cast<BFloat16*>(data); }
};

template <bool IsMixed>
auto input_at(const void* first, [[maybe_unused]] Format format, Index ahead) {
  if constexpr (IsMixed) {
    return MixedInput{first, ahead, format == Format::bfloat16};
  } else {
    return Input<float>{static_cast<const float*>(first), ahead};
  }
}

template <bool IsMixed>
auto output_at(void* first, [[maybe_unused]] Format format, bool streams) {
  if constexpr (IsMixed) {
    return MixedOutput{first, streams, format == Format::bfloat16};
  } else {
    return Output<float>{static_cast<float*>(first), streams};
  }
}

// Says whether a body that is compiled for mixed formats converts such an operand by itself.
inline bool converts_in_registers(Role role, Format format) {
  return format == Format::bfloat16 && (role == Role::in || role == Role::out);
}

inline Index bytes_of(Format format) { return format == Format::float32 ? 4 : 2; }

// An input is fetched so many elements ahead. That covers memory's latency, and the page boundaries where hardware
// stops.
inline Index usual_read_ahead(Format format) { return 2048 / bytes_of(format); }

// Streaming pays when an output would have left the last-level cache before anything reads it.
inline bool should_stream(const Shape& shape, const View& view) {
  constexpr Index fewest_bytes = 16 << 20, line_bytes = line_floats * sizeof(float);
  const Index bytes = bytes_of(view.format);
  if (shape.elements() * bytes < fewest_bytes || view.column_stride() != 1) return false;
  for (int axis = 0; axis < column_axis; ++axis) {
    if (view.strides[axis] * bytes % line_bytes != 0) return false;
  }
  return reinterpret_cast<std::uintptr_t>(view.data) % line_bytes == 0;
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

  Floats load(MixedInput row) const { return row.is_bfloat16 ? load(row.halves()) : load(row.floats()); }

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

  void store(MixedOutput row, Floats x) const { row.is_bfloat16 ? store(row.halves(), x) : store(row.floats(), x); }

  Floats inside_or(Floats x, float outside) const { return Whole ? x : where(first_lanes(count), x, outside); }
};

// Two whole vectors.
struct WideCursor : VectorPairCursor<Cursor<true>> {
  explicit WideCursor(Index column) : VectorPairCursor{{column, width}, {column + width, width}} {}

  using VectorPairCursor::load;
  using VectorPairCursor::store;

  template <class T>
  Floats load(Input<T> row) const {
    for (Index line = 0; line < Index{2} * width; line += line_floats * sizeof(float) / sizeof(T))
      prefetch(row.data, low.column + row.ahead + line);
    return load(row.data);
  }

  Floats load(MixedInput row) const { return row.is_bfloat16 ? load(row.halves()) : load(row.floats()); }

  void store(Output<float> row, Floats x) const {
    if (row.streams) return VectorPairCursor::store(Output<float>{row.data, true}, x);
    if (row.data != nullptr) store(row.data, x);
  }

  void store(BFloat16* row, Floats x, bool streams = false) const {
    const isa::Floats packed = packed_bfloat16(x).raw;
    if (streams) return isa::stream(reinterpret_cast<float*>(row + low.column), packed);
    std::memcpy(static_cast<void*>(row + low.column), &packed, sizeof packed);
  }

  void store(MixedOutput row, Floats x) const {
    row.is_bfloat16 ? store(row.halves(), x, row.streams) : store(row.floats(), x);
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
