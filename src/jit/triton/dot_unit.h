// What a CPU target offers for `tl.dot`. Its factors are first packed into words of four bytes, each of which holds as
// many steps of K as one lane of the unit's instruction multiplies.
#pragma once

#include "imbrex/tile/view.h"

namespace imbrex::tile::cpu {
class Prefetcher;
}

namespace imbrex::triton {

enum class FactorType : std::uint8_t { float32, float16, bfloat16, int8 };

struct DotShape {
  int rows, columns, size_k;
};

// The rows in which a factor lies: evenly spaced, or each where its own pointer says.
struct FactorRows {
  const void* first;
  Index stride;
  const void* const* each = nullptr;

  template <class T>
  const T* at(Index row) const {
    return each != nullptr ? static_cast<const T*>(each[row]) : static_cast<const T*>(first) + row * stride;
  }
};

// A factor before it is packed. Its lines are the rows of the left factor, or the columns of the right one. K is a
// multiple of 16, and so is the number of lines if they are adjacent.
struct Factor {
  FactorRows rows;
  bool has_adjacent_lines;  // A row in memory is then a step of K, and otherwise a line.
  int lines, size_k;
};

// A packed factor has room for a word for each of its elements, though it may use fewer. Floats need no packing.
struct PackedDot {
  tile::Matrix<float> sums;  // The sums of int8 are int32.
  tile::Matrix<const float> left, right;
  DotShape shape;
  bool adds;              // Otherwise the sums are overwritten.
  int prefetch_pace = 1;  // A unit fetches so many lines for each four words of a tile.
};

struct DotUnit {
  const char* name;
  FactorType type;
  DotShape multiple;  // It takes only sizes that are multiples of these.
  bool (*is_supported)();
  bool (*pays)();
  void (*pack_left)(const Factor& from, tile::Matrix<float> to);
  void (*pack_right)(const Factor& from, tile::Matrix<float> to);
  void (*multiply)(const PackedDot& dot, tile::cpu::Prefetcher& prefetcher);

  bool takes(DotShape shape) const {
    return shape.rows % multiple.rows == 0 && shape.columns % multiple.columns == 0 &&
           shape.size_k % multiple.size_k == 0;
  }
};

// Returns the fastest unit for a shape, or null if none passes its test. Each CPU target defines it.
const DotUnit* choose_dot_unit(FactorType type, DotShape shape);

}  // namespace imbrex::triton
