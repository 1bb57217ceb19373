// The register tile for instructions that multiply pairs of 16-bit numbers: two steps of K in each lane.
//
// A unit is such an instruction: its `name`, `is_supported()`, `pays()` and `accumulate(sum, a, b)`.
#pragma once

#include "imbrex/tile/cpu/gemm/block_walk.h"
#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/gemm/pack_pairs.h"

namespace imbrex::tile::cpu {

// Holds the sums of the first `Rows` rows of a tile. The last of them may lie outside C.
template <class Atom, Index Rows>
class PairSums {
 public:
  using A = PairBlock<micro_rows>;
  using B = PairBlock<panel_columns>;

  // Starts from the bits of `rows` rows of floats.
  IMBREX_DISSOLVE PairSums(Matrix<const float> from, Index rows) {
#pragma GCC unroll 8
    for (Index i = 0; i < Rows; ++i) {
#pragma GCC unroll 8
      for (Index j = 0; j < micro_vectors; ++j) sums_[i][j] = to_bits(load(from.data + j * width)).raw;
      if (i + 1 < Rows && is_inside(i + 1, rows)) from.data += from.row_stride;
    }
  }

  // Adds the products of one block, which has at least one step.
  IMBREX_DISSOLVE void accumulate(const A& block_a, const B& block_b, Index size_k, Prefetcher& prefetcher) {
    static_assert(pair_padding % (Index{2} * isa::micro_unroll) == 0);
    const float *a = block_a.pairs, *b = block_b.pairs, *const end = a + (size_k + 1) / 2;
    Prefetcher::Run run = prefetcher.resume();
    do {
      prefetcher.step(run);
#pragma GCC unroll 8
      for (Index k = 0; k < isa::micro_unroll; ++k) accumulate_pair(a + k, b + k * panel_columns);
      a += isa::micro_unroll;
      b += isa::micro_unroll * panel_columns;
    } while (a < end);
    prefetcher.pause(run);
  }

  // Stores `result(row, column, sums)` for each vector of the first `rows` rows.
  template <class Result>
  IMBREX_DISSOLVE void write(Matrix<float> c, Index rows, Result result) const {
#pragma GCC unroll 8
    for (Index i = 0; i < Rows; ++i) {
      if (!is_inside(i, rows)) break;
#pragma GCC unroll 8
      for (Index j = 0; j < micro_vectors; ++j) store(c.data + j * width, result(i, j * width, sums_[i][j]));
      c.data += c.row_stride;
      hide(c.data);
    }
  }

 private:
  static bool is_inside(Index row, Index rows) { return row < Rows - 1 || row < rows; }

  IMBREX_DISSOLVE void accumulate_pair(const float* a, const float* b) {
    isa::Bits columns[micro_vectors];
#pragma GCC unroll 8
    for (Index j = 0; j < micro_vectors; ++j) columns[j] = to_bits(load(b + j * width)).raw;
#pragma GCC unroll 8
    for (Index i = 0; i < Rows; ++i) {
      std::uint32_t pair = 0;
      std::memcpy(&pair, a + i * line_pairs, sizeof pair);
      const isa::Bits element = Bits(pair).raw;
#pragma GCC unroll 8
      for (Index j = 0; j < micro_vectors; ++j) {
        isa::Bits sum = sums_[i][j];  // GCC leaves an array in memory if the assembly takes its elements directly
        Atom::accumulate(sum, element, columns[j]);
        sums_[i][j] = sum;
      }
    }
#pragma GCC unroll 8
    for (const isa::Bits column : columns) isa::keep_alive(from_bits(Bits(column)).raw);
  }

  isa::Bits sums_[Rows][micro_vectors];
};

// Each block of int16 has scales of its own, so its sums are converted and added to the tile's totals.
template <class Atom, Index Rows>
[[gnu::noinline]] IMBREX_FLATTEN void multiply_int16(const PanelProduct& product, Prefetcher& prefetcher) {
  using Sums = PairSums<Atom, Rows>;
  BlockWalk<Rows, panel_columns> walk(sizeof(typename Sums::A), sizeof(typename Sums::B));
  walk.run(product, [&](BlockProduct block) {
    const auto* a = reinterpret_cast<const typename Sums::A*>(block.a);
    const auto* b = reinterpret_cast<const typename Sums::B*>(block.b);
    Sums sums(zero_rows<panel_columns>(), Rows);
    sums.accumulate(*a, *b, block.size_k, prefetcher);
    sums.write(block.c, block.rows, [a, b, addend = block.bias_or_c](Index row, Index column, Bits integers) {
      const Floats scaled = to_floats(integers) * load(b->steps + column);
      return fma(scaled, a->steps[row], load(addend.data + row * addend.row_stride + column));
    });
  });
}

// The sums of bfloat16 stay in registers for all of K. They start from the bias or C, so an element is one chain of
// additions however the driver cuts K.
template <class Atom, Index Rows>
[[gnu::noinline]] IMBREX_FLATTEN void multiply_bfloat16(const PanelProduct& product, Prefetcher& prefetcher) {
  using Sums = PairSums<Atom, Rows>;
  for (Index tile = 0; tile < product.tiles; ++tile) {
    const auto* a = reinterpret_cast<const typename Sums::A*>(product.a);
    const auto* b = reinterpret_cast<const typename Sums::B*>(product.b + tile * product.b_panel_bytes);
    Sums sums(addend_of<panel_columns>(product, tile), product.rows);
    Index left = product.size_k;
    do {
      sums.accumulate(*a++, *b++, std::min(left, scale_k), prefetcher);
      left -= scale_k;
    } while (left > 0);
    sums.write(product.c.from(0, tile * panel_columns), product.rows,
               [](Index /*row*/, Index /*column*/, Bits floats) { return from_bits(floats); });
  }
}

// A short panel takes the smallest even number of rows that covers it.
template <class Atom, NumberFormat Format, Index Rows = micro_rows>
void multiply_pairs(const PanelProduct& product, Prefetcher& prefetcher) {
  if constexpr (Rows > 2) {
    if (product.rows <= Rows - 2) return multiply_pairs<Atom, Format, Rows - 2>(product, prefetcher);
  }
  if constexpr (Format == NumberFormat::int16) {
    multiply_int16<Atom, Rows>(product, prefetcher);
  } else {
    multiply_bfloat16<Atom, Rows>(product, prefetcher);
  }
}

template <class Atom, NumberFormat Format>
constexpr MicroKernel pair_record() {
  return {Atom::name,
          Format,
          pair_block_k,
          PairPacker<micro_rows, Format, PairOrder::by_line>::packing(),
          PairPacker<panel_columns, Format, PairOrder::by_step>::packing(),
          multiply_pairs<Atom, Format>,
          Atom::is_supported,
          Atom::pays};
}

}  // namespace imbrex::tile::cpu
