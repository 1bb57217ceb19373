// Tiles in a target's fast memory, and expressions over them.
//
// A tile expression gives an expression of row.h for each of its rows, or a number if it has one column. So it has
// every operator and reduction of a row, and broadcasts as a row does.
//
// The target supplies the Program:
//   stride(columns), floats(rows, columns)   how a tile lies in memory
//   line(data, length)                       a Row there
//   each_row(rows, visit)                    calls visit(row), and then waits for all who share the tiles
//   multiply(c, a, b)                        adds a b to c, all TileMemory
// and for array.h, fetch(tile, block), put(block, tile) and element<T>(block).
#pragma once

#include "imbrex/tile/reductions.h"

namespace imbrex::tile {

struct TileMemory {
  float* data;
  int rows, columns, stride;
};

template <class T>
IMBREX_KERNEL constexpr Pair<int> extent_of() {
  if constexpr (is_tile<T>) {
    return {T::rows, T::columns};
  } else {
    return {1, 1};
  }
}

// What all of them broadcast to.
template <class... Arguments>
struct Extent {
  IMBREX_KERNEL static constexpr Pair<int> largest() {
    const Pair<int> all[] = {extent_of<Arguments>()...};
    Pair<int> most{1, 1};
    for (const Pair<int> one : all)
      most = {one.first > most.first ? one.first : most.first, one.second > most.second ? one.second : most.second};
    return most;
  }

  static constexpr int rows = largest().first, columns = largest().second;
  static_assert(((extent_of<Arguments>().first == rows || extent_of<Arguments>().first == 1) && ...),
                "these tiles differ in their number of rows, and neither has just one");
  static_assert(((extent_of<Arguments>().second == columns || extent_of<Arguments>().second == 1) && ...),
                "these tiles differ in their number of columns, and neither has just one");
};

template <class T>
IMBREX_KERNEL auto row_of(const T& argument, [[maybe_unused]] int row) {
  if constexpr (is_tile<T>) {
    return argument.row(T::rows == 1 ? 0 : row);
  } else {
    return argument;
  }
}

template <class First, class... Rest>
IMBREX_KERNEL auto program_of([[maybe_unused]] const First& first, [[maybe_unused]] const Rest&... rest) {
  if constexpr (is_tile<First>) {
    return first.program;
  } else {
    return program_of(rest...);
  }
}

template <class Program, int Rows, int Columns, class MakeRow>
struct ComputedTile : TileExpression {
  static constexpr int rows = Rows, columns = Columns;
  Program program;
  MakeRow row;
};

template <int Rows, int Columns, class Program, class MakeRow>
IMBREX_KERNEL ComputedTile<Program, Rows, Columns, MakeRow> tile_from_rows(Program program, MakeRow row) {
  return {{}, program, row};
}

template <class Program, int Rows, int Columns>
struct HeldTile : TileExpression {
  static constexpr int rows = Rows, columns = Columns;
  Program program;
  float* data;

  IMBREX_KERNEL HeldTile(Program program, float* data) : program(program), data(data) {}
  HeldTile(const HeldTile&) = default;

  IMBREX_KERNEL TileMemory memory() const { return {data, Rows, Columns, Program::stride(Columns)}; }
  IMBREX_KERNEL auto line(int row) const { return program.line(data + Index{row} * Program::stride(Columns), Columns); }

  IMBREX_KERNEL auto row(int number) const {
    if constexpr (Columns == 1) {
      return static_cast<float>(line(number)[0]);
    } else {
      return line(number);
    }
  }

  // NOLINTBEGIN(misc-unconventional-assign-operator, cert-oop54-cpp, bugprone-unhandled-*): as a Row's
  template <class Value>
  [[nodiscard]] IMBREX_KERNEL auto operator=(Value value) const {
    using Both = Extent<HeldTile, Value>;
    static_assert(Both::rows == Rows && Both::columns == Columns, "the value is larger than the tile that it goes to");
    const HeldTile self = *this;
    return tile_from_rows<Rows, Columns>(program,
                                         [self, value](int row) { return self.line(row) = row_of(value, row); });
  }
  [[nodiscard]] IMBREX_KERNEL auto operator=(const HeldTile& other) const { return operator= <HeldTile>(other); }
  // NOLINTEND(misc-unconventional-assign-operator, cert-oop54-cpp, bugprone-unhandled-*)

  template <class Value>
  [[nodiscard]] IMBREX_KERNEL auto operator+=(Value value) const {
    return *this = *this + value;
  }
};

template <class T>
constexpr bool is_held = false;
template <class Program, int Rows, int Columns>
constexpr bool is_held<HeldTile<Program, Rows, Columns>> = true;

// What expression.h, row.h and reductions.h hand over when they are given tiles.

template <class Function, class... Arguments>
IMBREX_KERNEL auto elementwise_by_rows(Function function, Arguments... arguments) {
  using All = Extent<Arguments...>;
  return tile_from_rows<All::rows, All::columns>(
      program_of(arguments...), [=](int row) { return elementwise(function, row_of(arguments, row)...); });
}

template <class Fold, class E>
IMBREX_KERNEL auto fold_by_rows([[maybe_unused]] Fold fold, E value) {
  if constexpr (E::columns == 1) {
    return value;
  } else {
    return tile_from_rows<E::rows, 1>(value.program, [=](int row) { return row_fold(fold, value.row(row)); });
  }
}

template <class First, class... Rest>
IMBREX_KERNEL void store_by_rows(First first, Rest... rest) {
  static_assert(((Rest::rows == First::rows && Rest::columns == First::columns) && ...),
                "the tiles of one store must have the same shape");
  first.program.each_row(First::rows, [&](int row) { store(first.row(row), rest.row(row)...); });
}

template <class To, class E>
IMBREX_KERNEL void cumsum_by_rows(To to, E value) {
  static_assert(is_held<To> && To::rows == E::rows && To::columns == E::columns,
                "cumsum needs a tile of the value's shape");
  to.program.each_row(To::rows, [&](int row) { cumsum(to.line(row), value.row(row)); });
}

template <class E>
IMBREX_KERNEL auto columns_of_tile(E value) {
  const auto program = value.program;
  return tile_from_rows<1, E::columns>(program, [program](int /*row*/) {
    if constexpr (E::columns == 1) {
      return std::uint32_t{0};
    } else {
      return columns_of(program.line(nullptr, E::columns));
    }
  });
}

// Each element's row number.
template <class E>
IMBREX_KERNEL auto rows_of(E value) {
  return tile_from_rows<E::rows, 1>(value.program, [](int row) { return static_cast<std::uint32_t>(row); });
}

// Returns the elements at the given columns, from each row of the tile.
template <class Program, int Rows, int Columns, class Which>
IMBREX_KERNEL auto gather(HeldTile<Program, Rows, Columns> from, Which columns) {
  static_assert(Columns > 1 && Which::columns == Columns, "gather takes as many columns as the tile has");
  return tile_from_rows<Extent<decltype(from), Which>::rows, Columns>(
      from.program, [=](int row) { return gather(row_of(from, row), row_of(columns, row)); });
}

// Adds the sum of the value's rows to a tile of one row, from the first to the last.
template <class To, class E>
IMBREX_KERNEL void add_rows(To total, E value) {
  static_assert(is_held<To> && To::rows == 1 && To::columns == E::columns,
                "add_rows needs a tile of one row, as wide as the value");
  total.program.each_row(1, [&](int /*row*/) {
    for (int row = 0; row < E::rows; ++row) store(total.line(0) += value.row(row));
  });
}

// sum += a b
template <class Sum, class A, class B>
IMBREX_KERNEL void dot(Sum sum, A a, B b) {
  static_assert(is_held<Sum> && is_held<A> && is_held<B>, "dot takes three tiles: store an expression in one first");
  static_assert(A::columns == B::rows, "dot(sum, a, b): a must have as many columns as b has rows");
  static_assert(Sum::rows == A::rows && Sum::columns == B::columns,
                "dot(sum, a, b): sum must have the rows of a and the columns of b");
  sum.program.multiply(sum.memory(), a.memory(), b.memory());
}

}  // namespace imbrex::tile
