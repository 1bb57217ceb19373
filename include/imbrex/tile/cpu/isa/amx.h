// Intel's AMX, in int8 and in bfloat16. Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 hold A, and 6 and 7 hold B.
#pragma once

#include "imbrex/tile/cpu/gemm/block_kernel.h"
#include "imbrex/tile/cpu/isa/amx_instructions.h"
#include "imbrex/tile/cpu/isa/processor.h"
#include "imbrex/tile/cpu/shuffle.h"

namespace imbrex::tile::cpu {

// What the two formats share.
template <NumberFormat Format>
struct Amx {
  static constexpr Index side = isa::tile_size, rows = 2 * side, columns = 2 * side;
  static_assert(width == side);

  static bool pays() { return true; }

  template <int Row, int Column>
  static void accumulate() {
    if constexpr (Format == NumberFormat::int8) {
      isa::multiply_int8_tiles<2 * Row + Column, 4 + Row, 6 + Column>();
    } else {
      isa::multiply_bfloat16_tiles<2 * Row + Column, 4 + Row, 6 + Column>();
    }
  }

  // Adds the products of 16 words of each line. B is streamed, so that A stays in L1. Tiles are not renamed, so each
  // load comes as long as it can after the last product that read its tile.
  static void accumulate_words(const float* upper_a, const float* lower_a, Index a_stride, const float* b,
                               Prefetcher& prefetcher, Index b_stride = columns) {
    isa::load_tile<4>(upper_a, a_stride);
    isa::stream_tile<6>(b, b_stride);
    accumulate<0, 0>();
    isa::stream_tile<7>(b + side, b_stride);
    accumulate<0, 1>();
    isa::load_tile<5>(lower_a, a_stride);
    accumulate<1, 0>();
    accumulate<1, 1>();
    prefetcher.fetch(4);  // The four products take 64 cycles.
  }

  static void store_sums(Matrix<float> to) {
    unrolled<4>([&](auto i) { isa::store_tile<decltype(i)::value>(to.at(i / 2 * side, i % 2 * side), to.row_stride); });
  }
};

struct AmxInt8 : Amx<NumberFormat::int8> {
  static constexpr const char* name = "AMX int8";
  static bool is_supported() { return isa::processor().amx_int8 && isa::may_use_tiles(); }

  using Words = Int8Words;
  static constexpr Index k_words = side;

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

  // The vector units scale one block's sums while the tiles multiply the next block.
  IMBREX_FLATTEN static void multiply(const PanelProduct& product, Prefetcher& prefetcher) {
    using Block = WordProduct<Words, rows, columns>;
    alignas(64) float sums[rows][columns];
    Block waiting{};  // This block's sums are in `sums`.
    const auto finish = [&](Index first_row, Index end) {
      for (Index row = first_row; row < std::min(end, waiting.rows); ++row)
        unrolled<2>([&](auto j) { waiting.finish(row, j * side, to_bits(load(sums[row] + j * side))); });
    };
    auto walk = block_walk_of<AmxInt8>(product.block_k);
    walk.run(product, [&](const BlockProduct& next) {
      const Block block{next};
      const Index rounds = ceil_div(block.words(), side), rows_per_round = ceil_div(rows, rounds);
      unrolled<4>([](auto tile) { isa::zero_tile<decltype(tile)::value>(); });
      const float *a = block.a_words(), *b = block.b_words();
      for (Index round = 0; round < rounds; ++round, a += side * rows, b += side * columns) {
        accumulate_words(a, a + side, rows, b, prefetcher);
        finish(round * rows_per_round, (round + 1) * rows_per_round);
      }
      store_sums({sums[0], columns, 1});
      waiting = block;
    });
    finish(0, rows);
  }

  static constexpr MicroKernel record() {
    return {name,     NumberFormat::int8, int8_block_k, PackerOfA<AmxInt8>::packing(), PackerOfB<AmxInt8>::packing(),
            multiply, is_supported,       pays,         isa::configure_tiles,          isa::restore_tiles};
  }
};

struct AmxBFloat16 : Amx<NumberFormat::bfloat16> {
  static constexpr const char* name = "AMX bf16";
  static bool is_supported() { return isa::processor().amx_bf16 && isa::may_use_tiles(); }

  // The sums start from the bias or C, and stay in the tiles for all of K.
  static void multiply_tile(const PanelProduct& product, Index tile, Matrix<const float> addend, Matrix<float> c,
                            Prefetcher& prefetcher) {
    static_assert(pair_padding % (2 * side) == 0);
    unrolled<4>(
        [&](auto i) { isa::load_tile<decltype(i)::value>(addend.at(i / 2 * side, i % 2 * side), addend.row_stride); });
    const auto* a = reinterpret_cast<const PairBlock<rows>*>(product.a);
    const auto* b = reinterpret_cast<const PairBlock<columns>*>(product.b + tile * product.b_panel_bytes);
    for (Index left = product.size_k; left > 0; left -= scale_k, ++a, ++b) {
      for (Index pair = 0; 2 * pair < std::min(left, scale_k); pair += side) {
        const float* upper_a = a->pairs + pair;
        accumulate_words(upper_a, upper_a + side * line_pairs, line_pairs, b->pairs + pair * columns, prefetcher);
      }
    }
    store_sums(c);
  }

  static void multiply(const PanelProduct& product, Prefetcher& prefetcher) {
    for (Index tile = 0; tile < product.tiles; ++tile) {
      const Matrix<const float> addend = addend_of<columns>(product, tile);
      const Matrix<float> c = product.c.from(0, tile * columns);
      if (product.rows >= rows) {
        multiply_tile(product, tile, addend, c, prefetcher);
        continue;
      }
      // A tile is always loaded and stored whole, so a short panel goes through a buffer.
      alignas(64) float buffer[rows * columns] = {};
      const Matrix<float> whole{buffer, columns, 1};
      stage(addend, product.rows, columns, buffer, columns);
      multiply_tile(product, tile, whole, whole, prefetcher);
      unstage(buffer, columns, product.rows, columns, c);
    }
  }

  static constexpr MicroKernel record() {
    return {name,
            NumberFormat::bfloat16,
            pair_block_k,
            PairPacker<rows, NumberFormat::bfloat16, PairOrder::by_line>::packing(),
            PairPacker<columns, NumberFormat::bfloat16, PairOrder::by_step>::packing(),
            multiply,
            is_supported,
            pays,
            isa::configure_tiles,
            isa::restore_tiles};
  }
};

}  // namespace imbrex::tile::cpu
