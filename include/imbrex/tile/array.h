// Tensors as a `grid` program sees them, and the loads and stores between them and its tiles.
#pragma once

#include "imbrex/tile/tile.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile {

constexpr Index unlimited = std::numeric_limits<Index>::max();

// Where a tile lies in a tensor.
struct Block {
  const GridOperand* array;
  Index offset, row_stride, column_stride;
  Pair<Index> corner, sizes;               // its first row and column, and how many the matrix has
  Pair<Index> mask{unlimited, unlimited};  // how many rows and columns may be touched

  IMBREX_KERNEL AnyMatrix matrix() const {
    const View& view = array->view;
    return {AnyMatrix{view.data, 0, 1, view.format}.from(0, offset).data, row_stride, column_stride, view.format};
  }

  // The rows and columns of a tile that the mask leaves.
  IMBREX_KERNEL Pair<int> live(const TileMemory& tile) const {
    if (mask.first <= 0 || mask.second <= 0) return {0, 0};
    return {mask.first < tile.rows ? static_cast<int>(mask.first) : tile.rows,
            mask.second < tile.columns ? static_cast<int>(mask.second) : tile.columns};
  }
};

template <class Tag>
struct BlockOf : Block {
  // Leaves out all but the first `rows` and `columns`.
  IMBREX_KERNEL BlockOf masked(Index rows, Index columns) const {
    BlockOf block = *this;
    block.mask = {rows < mask.first ? rows : mask.first, columns < mask.second ? columns : mask.second};
    return block;
  }

  // Leaves out what lies past the matrix's last row and column.
  IMBREX_KERNEL BlockOf masked() const { return masked(sizes.first - corner.first, sizes.second - corner.second); }

  IMBREX_KERNEL BlockOf transposed() const {
    return {{array,
             offset,
             column_stride,
             row_stride,
             {corner.second, corner.first},
             {sizes.second, sizes.first},
             {mask.second, mask.first}}};
  }
};

template <class Program, class Tag>
struct Array {
  Program program;
  const GridOperand* array;
  int first_axis;
  Index offset = 0;

  // Negative axes count from the end.
  IMBREX_KERNEL int rank() const { return max_rank - first_axis; }
  IMBREX_KERNEL Index size(int axis) const { return array->shape.sizes[place(axis)]; }
  IMBREX_KERNEL Index stride(int axis) const { return array->view.strides[place(axis)]; }
  IMBREX_KERNEL Index rows() const { return rank() < 2 ? 1 : size(-2); }
  IMBREX_KERNEL Index columns() const { return size(-1); }

  // Without its first axis.
  IMBREX_KERNEL Array operator[](Index index) const {
    return {program, array, first_axis + 1, offset + index * stride(0)};
  }

  // A vector counts as a matrix of one row.
  IMBREX_KERNEL BlockOf<Tag> at(Index row, Index column) const {
    const Index down = rank() < 2 ? 0 : stride(-2), across = stride(-1);
    return {{array, offset + row * down + column * across, down, across, {row, column}, {rows(), columns()}}};
  }

  // Returns a block at addresses of the author's own making, in elements. It knows no edges, so a mask must give them.
  IMBREX_KERNEL BlockOf<Tag> strided(Index first, Index row_stride, Index column_stride) const {
    return {{array, offset + first, row_stride, column_stride, {0, 0}, {unlimited, unlimited}}};
  }

  IMBREX_KERNEL typename Tag::Element operator()(Index row, Index column) const {
    return program.template element<typename Tag::Element>(at(row, column));
  }
  IMBREX_KERNEL typename Tag::Element operator()(Index column) const { return (*this)(0, column); }

 private:
  IMBREX_KERNEL int place(int axis) const { return axis < 0 ? max_rank + axis : first_axis + axis; }
};

// What the mask leaves out becomes zero.
template <class To, class Tag>
IMBREX_KERNEL void load(To tile, const BlockOf<Tag>& from) {
  static_assert(is_held<To>, "load takes a tile, and then where it comes from");
  static_assert(std::is_same_v<typename Tag::Element, float>, "a tile holds floats: read an index as array(i)");
  tile.program.fetch(tile.memory(), from);
}

template <class Tag, class From>
IMBREX_KERNEL void store(BlockOf<Tag> to, From tile) {
  static_assert(is_held<From>, "only a tile can be stored in a tensor: store the expression in one first");
  static_assert(is_written(Tag::role), "an In cannot be written: declare it as Out or InOut");
  tile.program.put(to, tile.memory());
}

// Hands out a program's arguments, in order.
template <class Program>
struct Arguments {
  Program program;
  const GridOperand* arrays;
  float* memory;

  template <class Tag>
  IMBREX_KERNEL auto next() {
    if constexpr (Tag::role == Role::tile) {
      const HeldTile<Program, Tag::rows, Tag::columns> tile(program, memory);
      memory += Program::floats(Tag::rows, Tag::columns);
      return tile;
    } else {
      const GridOperand* array = arrays++;
      return Array<Program, Tag>{program, array, max_rank - array->rank};
    }
  }
};

template <class Program, class Tag>
IMBREX_KERNEL constexpr Index floats_of() {
  if constexpr (Tag::role == Role::tile) {
    return Program::floats(Tag::rows, Tag::columns);
  } else {
    return 0;
  }
}

template <class Program, class... Tags>
IMBREX_KERNEL constexpr Index tile_floats(List<Tags...> /*operands*/) {
  return (floats_of<Program, Tags>() + ...);
}

// Braces fix the order in which the arguments are made.
struct CallInOrder {
  template <class Body, class... Values>
  IMBREX_KERNEL CallInOrder(const Body& body, Values... values) {
    body(values...);
  }
};

template <class Body, class Program, class... Tags>
IMBREX_KERNEL void run_program(const Body& body, List<Tags...> /*operands*/, Tiles which,
                               Arguments<Program> arguments) {
  CallInOrder{body, which, arguments.template next<Tags>()...};
}

}  // namespace imbrex::tile
