// What each generation's GEMM kernel is given, the order of its tiles, and how their K is split.
#pragma once

#include "imbrex/tile/cuda/memory.cuh"

namespace imbrex::tile::cuda {

// Each view has aligned lines along its last axis, whichever way that runs.
struct GemmOperands {
  View a, b;
  Index size_k = 0;
  Index part_k = 0;  // if the batch is the parts of one product's K
  float* bias_gradient = nullptr;
  bool sums_b = false;
};

// Tiles go down bands of a few, so those that run together share both operands in L2.
class TileOrder {
 public:
  IMBREX_KERNEL TileOrder(const Shape& shape, unsigned rows, unsigned columns)
      : rows_(rows),
        columns_(columns),
        down_(ceil_div(shape.rows(), rows)),
        across_(ceil_div(shape.columns(), columns)) {}

  IMBREX_KERNEL Index per_matrix() const { return Index{down_} * across_; }

  IMBREX_DEVICE Place corner(unsigned number) const {
    const unsigned tile = number % (down_ * across_), top = tile / across_ / band * band;
    const unsigned height = height_from(top), in_band = tile - top * across_;
    return {number / (down_ * across_), Index{top + in_band % height} * rows_, Index{in_band / height} * columns_};
  }

  // Returns the number of the tile that holds a place in the first matrix.
  IMBREX_DEVICE unsigned number(Place place) const {
    const unsigned row = static_cast<unsigned>(place.row) / rows_, top = row / band * band;
    return top * across_ + static_cast<unsigned>(place.column) / columns_ * height_from(top) + (row - top);
  }

 private:
  static constexpr unsigned band = 8;

  IMBREX_DEVICE unsigned height_from(unsigned top) const { return down_ - top < band ? down_ - top : band; }

  unsigned rows_, columns_, down_, across_;
};

// The steps of all the tiles, one tile after another, cut into equal shares. A tile has a partial sum from each share
// that meets it.
struct SplitK {
  TileOrder order;
  unsigned steps, share;

  Index most_parts() const { return steps % share == 0 ? steps / share : ceil_div(steps, share) + 1; }
  IMBREX_DEVICE unsigned first_share(unsigned tile) const { return tile * steps / share; }

  IMBREX_DEVICE unsigned parts_at(Place place) const {
    const unsigned tile = order.number(place);
    return ((tile + 1) * steps - 1) / share - first_share(tile) + 1;
  }
};

}  // namespace imbrex::tile::cuda
