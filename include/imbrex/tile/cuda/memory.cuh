// Reads and writes floats in any format, singly or in chunks.
#pragma once

#include "imbrex/tile/cuda/instructions.cuh"
#include "imbrex/tile/cuda/lanes.cuh"
#include "imbrex/tile/element.h"
#include "imbrex/tile/random.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cuda {

IMBREX_KERNEL int bytes_of(Format format) { return format == Format::float32 ? 4 : 2; }
IMBREX_KERNEL bool is_aligned(const void* data) { return reinterpret_cast<std::uintptr_t>(data) % chunk_bytes == 0; }

// Whether every line along the last axis starts a chunk.
inline bool has_aligned_lines(const View& view) {
  for (int axis = 0; axis < column_axis; ++axis) {
    if (view.strides[axis] * bytes_of(view.format) % chunk_bytes != 0) return false;
  }
  return is_aligned(view.data);
}

// Both convert both ways and then choose, because the compiler does not merge loads that stand behind branches.
IMBREX_DEVICE float widen(Format format, std::uint16_t bits) {
  return where(format == Format::bfloat16, float(BFloat16{bits}), widen(Float16{bits}));
}

IMBREX_DEVICE std::uint32_t narrow(Format format, Pair<float> pair) {
  const std::uint32_t brain = narrow(BFloat16{}, pair), half = narrow(Float16{}, pair);
  return format == Format::bfloat16 ? brain : half;
}

// The reverse of `narrow`.
template <class T>
IMBREX_DEVICE Pair<float> widen_pair(std::uint32_t word) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    return {from_bits(word << 16), from_bits(word & 0xffff0000U)};
  } else {
    return {widen(T{static_cast<std::uint16_t>(word)}), widen(T{static_cast<std::uint16_t>(word >> 16)})};
  }
}

IMBREX_DEVICE float read_element(const void* data, Format format, Index offset) {
  if (format == Format::float32) return read(static_cast<const float*>(data) + offset);
  return widen(format, read(static_cast<const std::uint16_t*>(data) + offset));
}

IMBREX_DEVICE void write_element(void* data, Format format, Index offset, float x) {
  if (format == Format::float32) return write(static_cast<float*>(data) + offset, x);
  write(static_cast<std::uint16_t*>(data) + offset, static_cast<std::uint16_t>(narrow(format, {x, x})));
}

template <int Count>
IMBREX_DEVICE Lanes<float, Count> read_floats(const void* from) {
  Words<4> chunks[Count / 4];
  IMBREX_UNROLL
  for (int i = 0; i < Count / 4; ++i) chunks[i] = read(static_cast<const Words<4>*>(from) + i);
  return make_lanes<Count>([&](int i) { return from_bits(chunks[i / 4].at[i % 4]); });
}

template <int Count>
IMBREX_DEVICE void write_floats(void* to, Lanes<float, Count> x) {
  const auto bits = to_bits(x);
  IMBREX_UNROLL
  for (int i = 0; i < Count; i += 4)
    write(static_cast<Words<4>*>(to) + i / 4, Words<4>{{bits.at[i], bits.at[i + 1], bits.at[i + 2], bits.at[i + 3]}});
}

IMBREX_DEVICE Lanes<float, 8> read_halves(const void* from, Format format) {
  const Words<4> chunk = read(static_cast<const Words<4>*>(from));
  Lanes<float, 8> x;
  IMBREX_UNROLL
  for (int i = 0; i < 8; ++i) x.at[i] = widen(format, static_cast<std::uint16_t>(chunk.at[i / 2] >> (i % 2 * 16)));
  return x;
}

IMBREX_DEVICE void write_halves(void* to, Format format, Lanes<float, 8> x) {
  Words<4> chunk;
  IMBREX_UNROLL
  for (int i = 0; i < 8; i += 2) chunk.at[i / 2] = narrow(format, {x.at[i], x.at[i + 1]});
  write(static_cast<Words<4>*>(to), chunk);
}

template <int Count>
IMBREX_DEVICE Lanes<std::uint32_t, Count> count_from(Counter counter, Index column) {
  return make_lanes<Count>(
      [&](int i) { return counter.first + static_cast<std::uint32_t>(column + i) * counter.step; });
}

struct Place {
  Index entry, row, column;
};

// Where one element lies in each of some views. The slow divisions are shared between them.
template <int Count>
IMBREX_DEVICE Lanes<Index, Count> offsets_of(const Shape& shape, const View* views, Place place) {
  auto offsets = make_lanes<Count>(
      [&](int i) { return place.row * views[i].row_stride() + place.column * views[i].column_stride(); });
  IMBREX_NO_UNROLL
  for (int axis = row_axis - 1; place.entry > 0; --axis) {
    const Index index = place.entry % shape.sizes[axis];
    place.entry /= shape.sizes[axis];
    offsets = offsets + make_lanes<Count>([&](int i) { return index * views[i].strides[axis]; });
  }
  return offsets;
}

// A view's matrix from an offset on. An absent view has no strides, and stays null.
IMBREX_DEVICE AnyMatrix entered(const View& view, Index offset) {
  return {static_cast<char*>(view.data) + offset * bytes_of(view.format), view.row_stride(), view.column_stride(),
          view.format};
}

IMBREX_DEVICE AnyMatrix entered(const Shape& shape, const View& view, Place place) {
  return entered(view, offsets_of<1>(shape, &view, place).at[0]);
}

}  // namespace imbrex::tile::cuda
