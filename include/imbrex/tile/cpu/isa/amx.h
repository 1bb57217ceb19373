// Intel's AMX, in int8 and in bfloat16. Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 hold A, and 6 and 7 hold B.
#pragma once

#include "imbrex/tile/cpu/gemm/block_kernel.h"
#include "imbrex/tile/cpu/isa/amx_instructions.h"
#include "imbrex/tile/cpu/isa/processor.h"
#include "imbrex/tile/cpu/shuffle.h"

namespace imbrex::tile::cpu {

template <class WordsOfFormat>
struct Amx {
  using Words = WordsOfFormat;
  static constexpr bool is_int8 = Words::format == NumberFormat::int8;
  static constexpr const char* name = is_int8 ? "AMX int8" : "AMX bf16";
  static bool is_supported() {
    return (is_int8 ? isa::processor().amx_int8 : isa::processor().amx_bf16) && isa::may_use_tiles();
  }
  static bool pays() { return true; }

  static constexpr Index side = isa::tile_size, rows = 2 * side, columns = 2 * side, k_words = side;
  static_assert(width == side);

  // Each tile is transposed where it lies.
  IMBREX_FLATTEN static void arrange_a(float* words) {
    for (Index line = 0; line < rows; line += side) {
      Floats square[side];
      unrolled<side>([&](auto k) { square[k] = load(words + k * rows + line); });
      transpose(square);
      unrolled<side>([&](auto i) { store(words + i * rows + line, square[i]); });
    }
  }

  static void arrange_b(float* /*words*/) {}

  template <int Row, int Column>
  static void accumulate() {
    if constexpr (is_int8) {
      isa::multiply_int8_tiles<2 * Row + Column, 4 + Row, 6 + Column>();
    } else {
      isa::multiply_bfloat16_tiles<2 * Row + Column, 4 + Row, 6 + Column>();
    }
  }

  IMBREX_FLATTEN static void multiply(const BlockProduct<Words, rows, columns>& product, Prefetcher& prefetcher) {
    const auto block = product;  // which no store can change
    unrolled<4>([](auto tile) { isa::zero_tile<decltype(tile)::value>(); });
    const float *a = block.a_words(), *b = block.b_words();
    Prefetcher::Run run = prefetcher.resume();
    for (Index left = block.words; left > 0; left -= side, a += side * rows, b += side * columns) {
      // Tiles are not renamed, so each load comes as long as it can after the last product that read its tile.
      isa::load_tile<4>(a, rows);
      isa::load_tile<6>(b, columns);
      accumulate<0, 0>();
      isa::load_tile<7>(b + side, columns);
      accumulate<0, 1>();
      isa::load_tile<5>(a + side, rows);
      accumulate<1, 0>();
      accumulate<1, 1>();
      for (int line = 0; line < 4; ++line) prefetcher.step(run);  // the four products take 64 cycles
    }
    prefetcher.pause(run);

    alignas(64) float sums[rows][columns];
    unrolled<4>([&](auto i) { isa::store_tile<decltype(i)::value>(&sums[i / 2 * side][i % 2 * side], columns); });
    for (Index row = 0; row < rows; ++row)
      unrolled<2>([&](auto j) { block.finish(row, j * side, to_bits(load(sums[row] + j * side))); });
  }

  static constexpr MicroKernel record() { return block_record<Amx>(isa::configure_tiles, isa::restore_tiles); }
};

}  // namespace imbrex::tile::cpu
