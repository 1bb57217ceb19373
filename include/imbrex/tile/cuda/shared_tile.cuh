// Matrices in shared memory, and how they get there.
#pragma once

#include <type_traits>

#include "imbrex/tile/cuda/memory.cuh"

namespace imbrex::tile::cuda {

constexpr int panel_bytes = 128;  // one word in each bank

// What a row's chunk numbers are XORed with, so that eight rows of one chunk lie in different banks.
template <class T>
struct Swizzle {
  IMBREX_KERNEL static unsigned of(unsigned row) { return row % 8; }
};

// Floats are also read without `ldmatrix`, two chunks from each of four rows: adjacent ones, or every other one.
template <>
struct Swizzle<float> {
  IMBREX_KERNEL static unsigned of(unsigned row) {
    return (row & 2) << 1 | ((row ^ row >> 2) & 1) << 1 | (row >> 2 & 1);
  }
};

// Its columns are cut into panels, which lie one after another.
template <class T, class Pattern = Swizzle<T>>
struct SharedTile {
  using Element = T;
  static constexpr unsigned chunk_columns = chunk_bytes / sizeof(T), panel_columns = panel_bytes / sizeof(T);

  char* data;
  unsigned rows, panels;

  IMBREX_KERNEL unsigned bytes() const { return rows * panels * panel_bytes; }

  IMBREX_KERNEL char* at(unsigned row, unsigned column) const {
    const unsigned chunk = column % panel_columns / chunk_columns ^ Pattern::of(row);
    return data + ((column / panel_columns * rows + row) * panel_bytes + chunk * chunk_bytes +
                   column % chunk_columns * unsigned{sizeof(T)});
  }

  IMBREX_DEVICE float element(unsigned row, unsigned column) const {
    if constexpr (std::is_same_v<T, Float16>) {
      return widen(read(reinterpret_cast<const T*>(at(row, column))));
    } else {
      return static_cast<float>(read(reinterpret_cast<const T*>(at(row, column))));
    }
  }
};

struct AsynchronousCopies {
  IMBREX_DEVICE static void copy(char* to, const char* from, int bytes) { copy_async(to, from, bytes); }
  IMBREX_DEVICE static void commit() { commit_copies(); }

  template <int Pending>
  IMBREX_DEVICE static void wait() {
    wait_for_copies<Pending>();
  }
};

// Through registers, for Volta and Turing. Only halves come this way.
struct SynchronousCopies {
  IMBREX_DEVICE static void copy(char* to, const char* from, int bytes) {
    write(reinterpret_cast<Words<4>*>(to),
          bytes == chunk_bytes ? read(reinterpret_cast<const Words<4>*>(from)) : Words<4>{});
    IMBREX_NO_UNROLL
    for (int byte = 0; byte < bytes % chunk_bytes; byte += 2)
      write(reinterpret_cast<std::uint16_t*>(to + byte), read(reinterpret_cast<const std::uint16_t*>(from + byte)));
  }

  IMBREX_DEVICE static void commit() {}

  template <int Pending>
  IMBREX_DEVICE static void wait() {}
};

// Fills the tile from a matrix with aligned lines, and with zeros beyond its `rows` and `columns`.
template <class Copies, class Tile>
IMBREX_DEVICE void fetch(Tile tile, AnyMatrix from, Index rows, Index columns, unsigned threads) {
  constexpr int size = sizeof(typename Tile::Element);
  constexpr unsigned chunks = panel_bytes / chunk_bytes;
  const unsigned first_row = thread_number() / chunks, rows_inside = rows < tile.rows ? rows : tile.rows;
  for (unsigned panel = 0; panel < tile.panels; ++panel) {
    const unsigned column = panel * Tile::panel_columns + thread_number() % chunks * Tile::chunk_columns;
    const Index left = (columns - column) * size;
    const int bytes = left < 0 ? 0 : left < chunk_bytes ? static_cast<int>(left) : chunk_bytes;
    const char* source = static_cast<const char*>(from.data) + (first_row * from.row_stride + column) * size;
    for (unsigned row = 0; row < tile.rows; row += threads / chunks) {
      Copies::copy(tile.at(first_row + row, column), source, first_row + row < rows_inside ? bytes : 0);
      source += threads / chunks * from.row_stride * size;
    }
  }
}

}  // namespace imbrex::tile::cuda
