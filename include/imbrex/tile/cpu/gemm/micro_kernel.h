// The register tile that every matrix product comes down to.
#pragma once

#include <algorithm>
#include <array>

#include "imbrex/tile/cpu/cursor.h"
#include "imbrex/tile/cpu/prefetcher.h"

namespace imbrex::tile::cpu {

using isa::micro_rows;
using isa::micro_vectors;
constexpr Index panel_columns = Index{micro_vectors} * width;

// C = A B + bias or C. A's elements are broadcast one at a time, so its strides are free. The rows of the
// others are adjacent elements, and B's can be read in whole vectors. The bias or C may be C, or absent.
struct Product {
  Matrix<const float> a, b;
  Matrix<float> c;
  Index size_k;
  Matrix<const float> bias_or_c = {};

  Product from(Index row, Index column) const {
    return {a.from(row, 0), b.from(0, column), c.from(row, column), size_k, bias_or_c.from(row, column)};
  }
};

// Otherwise the compiler keeps a pointer for each step of an unrolled loop, and runs out of registers.
template <class T>
void hide(T*& pointer) {
  asm("" : "+r"(pointer));
}

// Holds the strides of a product that are known when compiling, and so cost no instructions. The others are zero.
// A core that is shared with another thread has little room for instructions beside the multiply-adds.
template <Index ARow, Index AStep, Index BStep>
struct Known {
  static constexpr Index a_row = ARow, a_step = AStep, b_step = BStep;
  static constexpr Index prefetches = 1;  // Each turn of the unrolled loop fetches so many cache lines.
};

using NothingKnown = Known<0, 0, 0>;

// Each element of C is one chain of multiply-adds from zero, whatever the tile's shape.
template <int Rows, int Vectors, class Strides = NothingKnown>
IMBREX_FLATTEN void micro_kernel(const Product& product, int last_lanes, Prefetcher& prefetcher) {
  const auto known_or = [](Index known, Index given) { return known != 0 ? known : given; };
  const Index a_row = known_or(Strides::a_row, product.a.row_stride);
  const Index a_step = known_or(Strides::a_step, product.a.column_stride);
  const Index b_step = known_or(Strides::b_step, product.b.row_stride);
  const float* a = product.a.data;
  const float* b = product.b.data;

  Floats sums[Rows][Vectors];
  unrolled<Rows>([&](auto i) { unrolled<Vectors>([&](auto j) { sums[i][j] = 0.F; }); });

  const auto step = [&](auto /*number*/) {
    Floats columns[Vectors];  // NOLINT(misc-const-correctness)
    unrolled<Vectors>([&](auto j) { columns[j] = load(b + j * width); });
    unrolled<Rows>([&](auto i) {
      const Floats element = a[i * a_row];
      unrolled<Vectors>([&](auto j) { isa::accumulate(sums[i][j].raw, element.raw, columns[j].raw); });
    });
    unrolled<Vectors>([&](auto j) { isa::keep_alive(columns[j].raw); });
    a += a_step;
    b += b_step;
    if constexpr (Strides::a_step == 0) hide(a);
    if constexpr (Strides::b_step == 0) hide(b);
  };
  Prefetcher::Run run = prefetcher.resume();
  Index left = product.size_k;
  for (; left >= isa::micro_unroll; left -= isa::micro_unroll) {
    unrolled<Strides::prefetches>([&](auto /*number*/) { prefetcher.step(run); });
    unrolled<isa::micro_unroll>(step);
  }
#pragma GCC unroll 1
  for (; left > 0; --left) step(0);
  prefetcher.pause(run);

  Matrix<float> c = product.c;
  Matrix<const float> bias_or_c = product.bias_or_c;
  const auto write = [&](auto whole, bool adds) {
    unrolled<Rows>([&](auto i) {
      unrolled<Vectors>([&](auto j) {
        const Cursor<(decltype(j)::value < Vectors - 1) || decltype(whole)::value> at{j * width, last_lanes};
        at.store(c.data, adds ? at.load(bias_or_c.data) + sums[i][j] : sums[i][j]);
      });
      c.data += c.row_stride;
      bias_or_c.data += bias_or_c.row_stride;
      hide(c.data);
      hide(bias_or_c.data);
    });
  };
  const bool adds = bias_or_c.data != nullptr;
  if (last_lanes < width) return write(std::false_type{}, adds);
  adds ? write(std::true_type{}, true) : write(std::true_type{}, false);
}

template <int... Number>
constexpr auto micro_kernel_table(std::integer_sequence<int, Number...> /*numbers*/) {
  return std::array{&micro_kernel<Number / micro_vectors + 1, Number % micro_vectors + 1>...};
}

// Computes a tile at the edge of C, which has at most `micro_rows` by `panel_columns` elements.
[[gnu::noinline]] inline void multiply_edge(const Product& product, Index rows, Index columns, Prefetcher& prefetcher) {
  static constexpr auto kernels = micro_kernel_table(std::make_integer_sequence<int, micro_rows * micro_vectors>{});
  const Index vectors = ceil_div(columns, width);
  kernels[(rows - 1) * micro_vectors + vectors - 1](product, static_cast<int>(columns - (vectors - 1) * width),
                                                    prefetcher);
}

// A row of tiles, whose panels of B are `panel_stride` apart.
template <class Strides>
[[gnu::noinline]] IMBREX_FLATTEN void multiply_across(Product tile, Index rows, Index columns, Index panel_stride,
                                                      Prefetcher& prefetcher) {
  for (; columns > 0; columns -= panel_columns) {
    if (rows == micro_rows && columns >= panel_columns) {
      micro_kernel<micro_rows, micro_vectors, Strides>(tile, width, prefetcher);
    } else {
      multiply_edge(Product(tile), rows, std::min(columns, panel_columns), prefetcher);
    }
    if (columns <= panel_columns) return;
    tile.b.data += panel_stride;
    tile.c.data += panel_columns;
    tile.bias_or_c = tile.bias_or_c.from(0, panel_columns);
  }
}

// A column of whole tiles. Returns how many rows are left.
template <int Rows, int Vectors, class Strides>
[[gnu::noinline]] IMBREX_FLATTEN Index multiply_down(Product tile, Index rows, Prefetcher& prefetcher) {
  while (rows >= Rows) {
    micro_kernel<Rows, Vectors, Strides>(tile, width, prefetcher);
    rows -= Rows;
    if (rows == 0) break;
    tile = tile.from(Rows, 0);
  }
  return rows;
}

// Any size, for operands that are already in cache.
template <class Strides = NothingKnown>
[[gnu::noinline]] void multiply(const Product& product, Index rows, Index columns, Prefetcher& prefetcher) {
  // One vector short of a panel, there are registers for more rows.
  constexpr int narrow = micro_vectors - 1, tall = micro_rows * micro_vectors / narrow;
  for (Index column = 0; column < columns; column += panel_columns) {
    const Index count = std::min(panel_columns, columns - column);
    const Product panel = product.from(0, column);
    Index left = rows;
    if (count == panel_columns) left = multiply_down<micro_rows, micro_vectors, Strides>(panel, rows, prefetcher);
    if (count == Index{narrow} * width) left = multiply_down<tall, narrow, Strides>(panel, rows, prefetcher);
    for (; left > 0; left -= micro_rows)
      multiply_edge(panel.from(rows - left, 0), std::min<Index>(micro_rows, left), count, prefetcher);
  }
}

}  // namespace imbrex::tile::cpu
