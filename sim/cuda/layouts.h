// Which element of a matrix each lane holds, as the PTX manual has it. The kernels do not use this file, and the
// tests compare it with CuTe's tables.
#pragma once

#include <cstdint>

namespace imbrex::sim::cuda {

struct Cell {
  int row, column;
};

// `value` counts a lane's elements, of which a register holds `packed`.
constexpr Cell cell_of_a(int lane, int value, int packed) {
  const int word = value / packed;
  return {lane / 4 + word % 2 * 8, (lane % 4 + word / 2 * 4) * packed + value % packed};
}

// Its rows are K.
constexpr Cell cell_of_b(int lane, int value, int packed) {
  return {(lane % 4 + value / packed * 4) * packed + value % packed, lane / 4};
}

constexpr Cell cell_of_c(int lane, int value) { return {lane / 4 + value / 2 * 8, lane % 4 * 2 + value % 2}; }

// Volta's warp is four quadpairs, each of lanes 4 n to 4 n + 3 and the four that are 16 further.
constexpr int quadpair_of(int lane) { return lane / 4 % 4; }

// Returns a cell of a quadpair's A or B. Its rows are the rows of A or the columns of B, and its columns are K.
constexpr Cell cell_of_quadpair_operand(int lane, int value, bool transposed) {
  return transposed ? Cell{lane / 16 * 4 + value, lane % 4} : Cell{lane / 16 * 4 + lane % 4, value};
}

constexpr Cell cell_of_quadpair_sums(int lane, int value) {
  return {lane / 16 * 4 + (value & 2) + (lane & 1), (value & 4) + (lane & 2) + (value & 1)};
}

// Returns a cell of `ldmatrix`'s 16-bit elements. A row is the lane that gave its address.
constexpr Cell cell_of_load(int lane, int value, bool transposed) {
  const int pair = lane % 4 * 2 + value % 2, first_row = value / 2 * 8;
  return transposed ? Cell{first_row + pair, lane / 4} : Cell{first_row + lane / 4, pair};
}

// Returns a cell of `wgmma`'s 64 rows, for a thread of the warpgroup.
constexpr Cell cell_of_group_sums(int thread, int value) {
  const Cell cell = cell_of_c(thread % 32, value % 4);
  return {thread / 32 * 16 + cell.row, value / 4 * 8 + cell.column};
}

constexpr Cell cell_of_group_a(int thread, int value) {
  const Cell cell = cell_of_a(thread % 32, value, 2);
  return {thread / 32 * 16 + cell.row, cell.column};
}

// The hardware swizzles addresses, and not offsets in a tile.
constexpr std::uint32_t swizzled(std::uint32_t address) { return address ^ (address >> 3 & 0x70U); }

// A descriptor of shared memory.
struct Described {
  std::uint32_t start, leading_bytes, stride_bytes;
  bool is_known;  // the 128-byte swizzle, with no other bit set

  constexpr Described(std::uint64_t bits, bool is_blackwells)
      : start((bits & 0x3fffU) << 4),
        leading_bytes((bits >> 16 & 0x3fffU) << 4),
        stride_bytes((bits >> 32 & 0x3fffU) << 4),
        is_known((bits & ~0x3fff3fff3fffULL) == (is_blackwells ? 0x4000400000000000ULL : 0x4000000000000000ULL)) {}

  // A lane is a row of A or a column of B.
  constexpr std::uint32_t address(int lane, int k, int element_bytes, bool is_transposed) const {
    const int across = 128 / element_bytes;
    return swizzled(start + (is_transposed ? lane / across * leading_bytes + lane % across * element_bytes +
                                                 k / 8 * stride_bytes + k % 8 * 128
                                           : lane / 8 * stride_bytes + lane % 8 * 128 + k * element_bytes));
  }
};

// An instruction descriptor of `tcgen05.mma.kind::f16`.
struct ProductKind {
  int a_format, b_format;  // 0 for fp16 and 1 for bf16
  bool transposes_a, transposes_b;
  int rows, columns;
  bool is_known;  // dense, into floats, and with nothing negated

  constexpr explicit ProductKind(std::uint32_t bits)
      : a_format(static_cast<int>(bits >> 7 & 7)),
        b_format(static_cast<int>(bits >> 10 & 7)),
        transposes_a((bits >> 15 & 1) != 0),
        transposes_b((bits >> 16 & 1) != 0),
        rows(static_cast<int>(bits >> 24 & 31) * 16),
        columns(static_cast<int>(bits >> 17 & 63) * 8),
        is_known((bits & ~0x1f7f8480U) == 0x10U) {}
};

}  // namespace imbrex::sim::cuda
