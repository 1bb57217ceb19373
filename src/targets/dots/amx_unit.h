// Multiplies packed blocks on Intel's AMX, whose tiles take the same words as the vector units do.
#pragma once

#include "imbrex/tile/cpu/isa/amx.h"
#include "targets/dots/words.h"

namespace imbrex::tile::cpu::dots {

template <class Tiles, class Words>
struct AmxUnit {
  static void multiply(const triton::PackedDot& dot, Prefetcher& prefetcher) {
    constexpr Index side = Tiles::side;
    isa::configure_tiles();
    for (Index row = 0; row < dot.shape.rows; row += Tiles::rows) {
      for (Index column = 0; column < dot.shape.columns; column += Tiles::columns) {
        const Matrix<float> sums = dot.sums.from(row, column);
        unrolled<4>([&](auto i) {
          constexpr int tile = decltype(i)::value;
          dot.adds ? isa::load_tile<tile>(sums.at(i / 2 * side, i % 2 * side), sums.row_stride)
                   : isa::zero_tile<tile>();
        });
        for (Index word = 0; word < dot.shape.size_k / Words::steps; word += side) {
          Tiles::accumulate_words(dot.left.at(row, word), dot.left.at(row + side, word), dot.left.row_stride,
                                  dot.right.at(word, column), prefetcher, dot.right.row_stride);
        }
        Tiles::store_sums(sums);
      }
    }
    isa::restore_tiles();
  }

  static constexpr triton::DotUnit record(triton::FactorType type) {
    return {Tiles::name,         type,        {Tiles::rows, Tiles::columns, Tiles::side * Words::steps},
            Tiles::is_supported, Tiles::pays, pack<Words, true>,
            pack<Words, false>,  multiply};
  }
};

}  // namespace imbrex::tile::cpu::dots
