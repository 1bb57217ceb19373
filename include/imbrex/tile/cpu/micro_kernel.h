// The register tile that every matrix product comes down to.
#pragma once

#include <algorithm>
#include <array>

#include "imbrex/tile/cpu/cursor.h"
#include "imbrex/tile/cpu/lookahead.h"

namespace imbrex::tile::cpu {

using isa::micro_rows;
using isa::micro_vectors;
constexpr Index panel_columns = Index{micro_vectors} * width;

// C = A B + addend. A's elements are broadcast one at a time, so its strides are free. The rows of the
// others are adjacent elements, and B's can be read in whole vectors. The addend may be C, or absent.
struct Product {
  Matrix<const float> a, b;
  Matrix<float> c;
  Index depth;
  Matrix<const float> addend = {};
};

// Each element of C is one chain of multiply-adds from zero, whatever the tile's shape.
template <int Rows, int Vectors>
IMBREX_FLATTEN void micro_kernel(const Product& product, int last_lanes, Lookahead& lookahead) {
  constexpr Index unroll = width == 16 ? 2 : 4;  // some 40 cycles; with more, GCC moves accumulators about
  const Index a_row = product.a.row_stride, a_step = product.a.column_stride, b_step = product.b.row_stride;
  const float* a = product.a.data;
  const float* b = product.b.data;

  Floats sums[Rows][Vectors];
  unrolled<Rows>([&](auto i) { unrolled<Vectors>([&](auto j) { sums[i][j] = 0.F; }); });

  const auto step = [&](auto /*number*/) {
    Floats columns[Vectors];
    unrolled<Vectors>([&](auto j) { columns[j] = load(b + j * width); });
    unrolled<Rows>([&](auto i) {
      const Floats element = a[i * a_row];
      unrolled<Vectors>([&](auto j) { sums[i][j] = fma(element, columns[j], sums[i][j]); });
    });
    a += a_step;
    b += b_step;
    // Otherwise the compiler keeps a pointer for each unrolled step, and runs out of registers.
    asm("" : "+r"(a), "+r"(b));
  };
  Lookahead::Run run = lookahead.resume();
  Index left = product.depth;
  for (; left >= unroll; left -= unroll) {
    lookahead.step(run);
    unrolled<unroll>(step);
  }
#pragma GCC unroll 1
  for (; left > 0; --left) step(0);
  lookahead.pause(run);

  Matrix<float> c = product.c;
  Matrix<const float> addend = product.addend;
  const auto write = [&](auto whole, bool adds) {
    unrolled<Rows>([&](auto i) {
      unrolled<Vectors>([&](auto j) {
        const Cursor<(decltype(j)::value < Vectors - 1) || decltype(whole)::value> at{j * width, last_lanes};
        at.store(c.data, adds ? at.load(addend.data) + sums[i][j] : sums[i][j]);
      });
      c.data += c.row_stride;
      addend.data += addend.row_stride;
      asm("" : "+r"(c.data), "+r"(addend.data));
    });
  };
  const bool adds = addend.data != nullptr;
  if (last_lanes < width) return write(std::false_type{}, adds);
  adds ? write(std::true_type{}, true) : write(std::true_type{}, false);
}

template <int... Number>
constexpr auto micro_kernel_table(std::integer_sequence<int, Number...> /*numbers*/) {
  return std::array{&micro_kernel<Number / micro_vectors + 1, Number % micro_vectors + 1>...};
}

// At most `micro_rows` by `panel_columns`.
inline void multiply_tile(const Product& product, Index rows, Index columns, Lookahead& lookahead) {
  static constexpr auto kernels = micro_kernel_table(std::make_integer_sequence<int, micro_rows * micro_vectors>{});
  const Index vectors = ceil_div(columns, width);
  kernels[(rows - 1) * micro_vectors + vectors - 1](product, static_cast<int>(columns - (vectors - 1) * width),
                                                    lookahead);
}

// Any size, for operands that are already in cache.
[[gnu::noinline]] inline void multiply(const Product& product, Index rows, Index columns, Lookahead& lookahead) {
  // One vector short of a panel, there are registers for more rows.
  constexpr int narrow = micro_vectors - 1, tall = std::min(8, micro_rows * micro_vectors / narrow);
  for (Index column = 0; column < columns; column += panel_columns) {
    const Index tile_columns = std::min(panel_columns, columns - column);
    Product tile{product.a, product.b.from(0, column), {}, product.depth};
    for (Index row = 0; row < rows;) {
      tile.a = product.a.from(row, 0);
      tile.c = product.c.from(row, column);
      tile.addend = product.addend.from(row, column);
      if (tile_columns == Index{narrow} * width && row + tall <= rows) {
        micro_kernel<tall, narrow>(tile, width, lookahead);
        row += tall;
      } else {
        multiply_tile(tile, std::min<Index>(micro_rows, rows - row), tile_columns, lookahead);
        row += micro_rows;
      }
    }
  }
}

}  // namespace imbrex::tile::cpu
