// A kernel lists its operands with these tags, so that a schedule knows what to prefetch or stage.
#pragma once

#include "imbrex/tile/base.h"

namespace imbrex::tile {

enum class Role : std::uint8_t {
  in,
  out,
  in_out,
  position,
  per_column,
  per_row,
  per_row_out,
  column_sum,
  table,
  scratch,
  tile
};

template <Role R, class T>
struct Operand {
  static constexpr Role role = R;
  using Element = T;
};

// Both `map` and `rows` bodies take these.
template <class T>
using In = Operand<Role::in, T>;
template <class T>
using Out = Operand<Role::out, T>;                        // Stores are dropped if its data is null.
using Position = Operand<Role::position, std::uint32_t>;  // It has no memory, and is the offset that its strides give.

// Only `map` bodies take this.
template <class T>
using InOut = Operand<Role::in_out, T>;

// Only `rows` bodies take these.
template <class T>
using PerColumn = Operand<Role::per_column, T>;  // All rows share this one row.
template <class T>
using PerRow = Operand<Role::per_row, T>;  // It arrives as a scalar.
template <class T>
using PerRowOut = Operand<Role::per_row_out, T>;  // It arrives as a reference to a scalar.
template <class T>
using ColumnSum = Operand<Role::column_sum, T>;  // It takes `+=`, and sums over rows in an order that the shape fixes.
template <class T>
using Table = Operand<Role::table, T>;          // It has any number of rows, which are read by index.
using Scratch = Operand<Role::scratch, float>;  // This is the room for `keep`.

// A tile is floats in the target's fast memory. Only `grid` programs take it, beside In, Out and InOut.
template <int Rows, int Columns>
struct Tile : Operand<Role::tile, float> {
  static_assert(Rows > 0 && Columns > 0, "a tile has at least one row and one column");
  static constexpr int rows = Rows, columns = Columns;
};

IMBREX_KERNEL constexpr bool is_written(Role role) {
  return role == Role::out || role == Role::in_out || role == Role::per_row_out || role == Role::column_sum;
}

// Whether a tensor stands behind it.
IMBREX_KERNEL constexpr bool is_tensor(Role role) {
  return role != Role::position && role != Role::scratch && role != Role::tile;
}

}  // namespace imbrex::tile
