// Which element of a matrix each lane holds, as the PTX manual has it. The kernels do not use this file, and the
// tests compare it with CuTe's tables.
#pragma once

namespace imbrex::sim::cuda {

struct Cell {
  int row, column;
};

// `value` counts a lane's elements, of which a register holds `packed`.
constexpr Cell cell_of_a(int lane, int value, int packed) {
  const int word = value / packed;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * packed + value % packed};
}

// Its rows are the depth.
constexpr Cell cell_of_b(int lane, int value, int packed) {
  return {(lane % 4 + value / packed * 4) * packed + value % packed, lane / 4};
}

constexpr Cell cell_of_c(int lane, int value) { return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2}; }

// Of `ldmatrix`'s 16-bit elements. A row is the lane that gave its address.
constexpr Cell cell_of_load(int lane, int value, bool transposed) {
  const int pair = lane % 4 * 2 + value % 2, first_row = value / 2 * 8;
  return transposed ? Cell{first_row + pair, lane / 4} : Cell{first_row + lane / 4, pair};
}

}  // namespace imbrex::sim::cuda
