// What each generation's GEMM kernel is given, and the order of its tiles.
#pragma once

#include "imbrex/tile/cuda/memory.cuh"

namespace imbrex::tile::cuda {

// Each view has aligned lines along its last axis, whichever way that runs.
struct Factors {
  View a, b;
  Index depth = 0;
  Index part_depth = 0;  // if the batch is the parts of one product's depth
  float* depth_sums = nullptr;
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
    constexpr unsigned band = 8;
    const unsigned tile = number % (down_ * across_), top = tile / across_ / band * band;
    const unsigned height = down_ - top < band ? down_ - top : band, in_band = tile - top * across_;
    return {number / (down_ * across_), Index{top + in_band % height} * rows_, Index{in_band / height} * columns_};
  }

 private:
  unsigned rows_, columns_, down_, across_;
};

}  // namespace imbrex::tile::cuda
