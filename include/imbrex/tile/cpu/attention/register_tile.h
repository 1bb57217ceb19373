// The register tile of attention's products, for floats and for pairs of 16-bit numbers.
//
// A word is one float or one pair, and a step of a sum takes one word of A and a row of words of B. Each element of a
// result is one chain of steps from zero, whatever the tile's shape.
#pragma once

#include "imbrex/tile/cpu/attention/strip_walk.h"

namespace imbrex::tile::cpu {

// Attention has three kinds of product, and each has strides that are known when compiling.
enum class SumOver : std::uint8_t {
  features,  // A has keys or values, B is a tile of transposed queries, and the result replaces a tile
  keys,      // A is a tile, read by its lanes, and the result is added to rows of queries
  queries,   // A is a tile, read by its rows, and the result is added to rows of keys
};

struct TileProduct {
  const float *a, *b;
  Index stride;  // The rows of the operand that is not a tile lie so far apart.
  Matrix<float> c;
  Index steps;
  const float* row_scales = nullptr;   // They multiply the sums of int16.
  const float* lane_scales = nullptr;  // They multiply the sums of pairs over features.
};

struct FloatUnit {
  static constexpr NumberFormat format = NumberFormat::float32;
  using Sum = isa::Floats;

  static Floats broadcast(const float* word) { return *word; }
  static void accumulate(Sum& sum, Floats a, Floats b) { isa::accumulate(sum, a.raw, b.raw); }
  static Floats finish(Sum sum) { return sum; }
};

template <class Atom, NumberFormat Format>
struct PairUnit {
  static constexpr NumberFormat format = Format;
  using Sum = isa::Bits;

  static Floats broadcast(const float* word) {
    std::uint32_t pair = 0;
    std::memcpy(&pair, word, sizeof pair);
    return from_bits(Bits(pair));
  }

  static void accumulate(Sum& sum, Floats a, Floats b) { Atom::accumulate(sum, to_bits(a).raw, to_bits(b).raw); }
  static Floats finish(Sum sum) { return Format == NumberFormat::int16 ? to_floats(sum) : from_bits(Bits(sum)); }
};

// Sums over the features replace what C held, and the others are added to it.
template <class Unit, SumOver Over>
void write_sums(const TileProduct& product, Floats sums, Floats row_scale, Index column, float* c) {
  constexpr bool has_row_scales = Unit::format == NumberFormat::int16;
  if constexpr (Over == SumOver::features) {
    const Floats scaled = Unit::format != NumberFormat::float32 ? sums * load(product.lane_scales + column) : sums;
    store(c, has_row_scales ? scaled * row_scale : scaled);
  } else {
    store(c, has_row_scales ? fma(sums, row_scale, load(c)) : sums + load(c));
  }
}

template <class Unit, SumOver Over, int Rows, int Vectors>
void register_tile(const TileProduct& product, Index row, Index column, Prefetcher& prefetcher) {
  const Index a_row = Over == SumOver::features ? product.stride : Over == SumOver::keys ? 1 : tile_stride;
  constexpr Index a_step = Over == SumOver::keys ? tile_stride : 1;
  const Index b_step = Over == SumOver::features ? tile_stride : product.stride;
  const float* a = product.a + row * a_row;
  const float* b = product.b + column;

  typename Unit::Sum sums[Rows][Vectors];
  unrolled<Rows>([&](auto i) { unrolled<Vectors>([&](auto j) { sums[i][j] = typename Unit::Sum{}; }); });
  const auto step = [&](auto /*number*/) {
    Floats columns[Vectors];  // NOLINT(misc-const-correctness)
    unrolled<Vectors>([&](auto j) { columns[j] = load(b + j * width); });
    unrolled<Rows>([&](auto i) {
      const Floats word = Unit::broadcast(a + i * a_row);
      unrolled<Vectors>([&](auto j) { Unit::accumulate(sums[i][j], word, columns[j]); });
    });
    unrolled<Vectors>([&](auto j) { isa::keep_alive(columns[j].raw); });
    a += a_step;
    b += b_step;
    if constexpr (Over != SumOver::features) hide(b);
  };
  constexpr int unroll = Rows >= micro_rows ? std::min(isa::micro_unroll, 4) : 2;
  Prefetcher::Run run = prefetcher.resume();
  Index left = product.steps;
  for (; left >= unroll; left -= unroll) {
    prefetcher.step(run);
    if constexpr (Unit::format != NumberFormat::float32) prefetcher.step(run);  // Pairs have half the steps.
    unrolled<unroll>(step);
  }
#pragma GCC unroll 1
  for (; left > 0; --left) step(0);
  prefetcher.pause(run);

  const Index c_row = Over == SumOver::features ? tile_stride : product.c.row_stride;
  float* c = product.c.data + row * c_row + column;
  unrolled<Rows>([&](auto i) {
    const Floats row_scale = Unit::format == NumberFormat::int16 ? product.row_scales[row + i] : 1.F;
    unrolled<Vectors>([&](auto j) {
      write_sums<Unit, Over>(product, Unit::finish(sums[i][j]), row_scale, column + j * width, c + j * width);
    });
    c += c_row;
    hide(c);
  });
}

// Runs tiles of `Rows` rows from `row` on, and then lower ones for what is left.
template <class Unit, SumOver Over, int Rows, int Vectors>
[[gnu::noinline]] IMBREX_FLATTEN void multiply_panel(const TileProduct& product, Index row, Index rows, Index column,
                                                     Prefetcher& prefetcher) {
  // Two tiles of four rows hide the instructions' latency, which one of two rows does not.
  const Index end = Rows == 6 && rows % 6 == 2 ? rows - 8 : rows;
  for (; row + Rows <= end; row += Rows) register_tile<Unit, Over, Rows, Vectors>(product, row, column, prefetcher);
  if constexpr (Rows > 1) {
    constexpr int lower = Rows > 4 ? 4 : Rows / 2;
    if (row < rows) multiply_panel<Unit, Over, lower, Vectors>(product, row, rows, column, prefetcher);
  }
}

// Multiplies for `rows` rows, in whole vectors that cover `columns`.
template <class Unit, SumOver Over>
void multiply_words(const TileProduct& product, Index rows, Index columns, Prefetcher& prefetcher) {
  for (Index column = 0; column < columns; column += panel_columns) {
    const Index vectors = ceil_div(std::min(panel_columns, columns - column), width);
    unrolled<micro_vectors>([&](auto fewer) {
      constexpr int count = micro_vectors - decltype(fewer)::value;
      constexpr int tall = std::max(micro_rows, std::min(8, micro_rows * micro_vectors / count));
      if (vectors == count) multiply_panel<Unit, Over, tall, count>(product, 0, rows, column, prefetcher);
    });
  }
}

}  // namespace imbrex::tile::cpu
