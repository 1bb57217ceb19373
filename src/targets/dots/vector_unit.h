// Multiplies packed blocks in vector registers. An atom is an instruction that adds a product of words to each lane.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "targets/dots/words.h"

namespace imbrex::tile::cpu::dots {

using triton::DotUnit;
using triton::FactorType;
using triton::PackedDot;

struct MultiplyAdd {
  static constexpr const char* name = "fp32";
  static bool is_supported() { return true; }
  static bool pays() { return true; }
  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) {
    auto total = reinterpret_cast<isa::Floats>(sum);
    isa::accumulate(total, reinterpret_cast<isa::Floats>(a), reinterpret_cast<isa::Floats>(b));
    sum = reinterpret_cast<isa::Bits>(total);
  }
};

// If the atom takes unsigned bytes on the left, 128 is added to them, and each column's sums start from minus what that
// adds. Those offsets lie in the row after the right factor's words.
template <class Atom, class Words, bool IsShifted = false>
class VectorUnit {
 public:
  static constexpr DotUnit record(FactorType type) {
    return {Atom::name, type,    {1, 1, 1}, Atom::is_supported, Atom::pays, pack<Words, true, shift>,
            pack_right, multiply};
  }

  static void multiply(const PackedDot& dot, Prefetcher& prefetcher) {
    if constexpr (std::is_same_v<typename Words::Element, float>) {
      if (dot.shape.columns < width || dot.shape.size_k < 4) {
        for (Index column = 0; column < dot.shape.columns; column += width)
          multiply_down<8, 1, false>(dot, 0, column, prefetcher);
        return;
      }
    }
    // The prefetches are spread over the loop's iterations, of which narrow factors have few for their bytes.
    constexpr Index tile_columns = Index{micro_vectors} * width;
    const Index tiles = ceil_div(dot.shape.rows, micro_rows) * ceil_div(dot.shape.columns, tile_columns);
    const Index iterations = tiles * ceil_div(dot.shape.size_k, Index{4} * Words::steps);
    PackedDot part = dot;
    part.prefetch_pace = static_cast<int>(std::min<Index>(ceil_div(prefetcher.lines_left(), iterations), 4));

    // A float's 24 bits hold the sum of 1,024 products of int8 exactly.
    if (sums_integers_as_floats) part.shape.size_k = std::min(dot.shape.size_k, 1024);
    for (Index k = 0; k < dot.shape.size_k; k += part.shape.size_k, part.adds = true) {
      part.left = dot.left.from(0, k), part.right = dot.right.from(k, 0);
      multiply_panels(part, prefetcher);
    }
  }

 private:
  static constexpr std::uint32_t shift = IsShifted ? 0x80808080U : 0;
  static constexpr bool has_integer_sums = std::is_integral_v<typename Words::Element>;
  static constexpr bool sums_integers_as_floats = has_integer_sums && Words::steps == 1;

  IMBREX_FLATTEN static void pack_right(const triton::Factor& from, Matrix<float> to) {
    pack<Words, false>(from, to);
    if constexpr (IsShifted) {
      const Index words = from.size_k / Words::steps;
      for (Index column = 0; column < from.lines; column += width) {
        isa::Bits sums[4] = {};  // NOLINT(misc-const-correctness)
        for (Index word = 0; word < words; word += 4) {
          unrolled<4>(
              [&](auto i) { Atom::accumulate(sums[i], Bits(shift).raw, load_words(to.at(word + i, column)).raw); });
        }
        store(to.at(words, column), from_bits(Bits(0) - Bits(sums[0] + sums[1] + sums[2] + sums[3])));
      }
    }
  }

  static Floats total_of(Bits sum) {
    if constexpr (sums_integers_as_floats) {
      return reinterpret_cast<isa::Floats>(__builtin_convertvector(from_bits(sum).raw, Mask::Raw));
    }
    return from_bits(sum);
  }

  static Floats add(Floats a, Floats b) { return has_integer_sums ? from_bits(to_bits(a) + to_bits(b)) : a + b; }

  // Computes one tile. Only a block that is narrower than a vector has lanes to leave out.
  template <int Rows, int Vectors, bool IsWhole>
  IMBREX_DISSOLVE static void multiply_tile(const PackedDot& dot, Index row, Index column, Prefetcher& prefetcher) {
    const Index words = dot.shape.size_k / Words::steps, a_stride = dot.left.row_stride,
                b_stride = dot.right.row_stride;
    const float *a = dot.left.data + row * a_stride, *b = dot.right.data + column;
    isa::Bits sums[Rows][Vectors];
    unrolled<Vectors>([&](auto j) {
      const Bits offset = IsShifted ? load_words(b + words * b_stride + j * width) : Bits(0);
      unrolled<Rows>([&](auto i) { sums[i][j] = offset.raw; });
    });

    const auto step = [&](auto number) {
      isa::Bits columns[Vectors];  // NOLINT(misc-const-correctness)
      unrolled<Vectors>([&](auto j) { columns[j] = to_bits(load(b + j * width)).raw; });
      unrolled<Rows>([&](auto i) {
        std::uint32_t word = 0;
        std::memcpy(&word, a + i * a_stride + number, sizeof word);
        const Bits element = word;
        unrolled<Vectors>([&](auto j) {
          isa::Bits sum = sums[i][j];  // GCC leaves an array in memory if the assembly takes its elements directly.
          Atom::accumulate(sum, element.raw, columns[j]);
          sums[i][j] = sum;
        });
      });
      unrolled<Vectors>([&](auto j) { isa::keep_alive(from_bits(Bits(columns[j])).raw); });
      b += b_stride;
      hide(b);
    };
    constexpr Index unroll = IsWhole ? 4 : 1;
    Prefetcher::Run run = prefetcher.resume();
    const float* const end = a + words;
    const int pace = dot.prefetch_pace;
    do {
      for (int line = 0; line < pace; ++line) prefetcher.step(run);
      unrolled<unroll>(step);
      a += unroll;
      hide(a);
    } while (a < end);
    prefetcher.pause(run);

    const Index c_stride = dot.sums.row_stride;
    const auto write = [&, c = dot.sums.data + row * c_stride + column](bool adds) mutable {
      unrolled<Rows>([&](auto i) {
        unrolled<Vectors>([&](auto j) {
          const Cursor<IsWhole> at{j * width, std::min(dot.shape.columns, width)};
          at.store(c, adds ? add(at.load(c), total_of(sums[i][j])) : total_of(sums[i][j]));
        });
        c += c_stride;
        hide(c);
      });
    };
    auto once = write;
    dot.adds ? once(true) : once(false);
  }

  // Computes a column of tiles. Sizes are powers of two, so tiles of 4, 2 and 1 rows cover what is left.
  template <int Rows, int Vectors, bool IsWhole = true>
  [[gnu::noinline]] IMBREX_FLATTEN static void multiply_down(const PackedDot& dot, Index row, Index column,
                                                             Prefetcher& prefetcher) {
    for (; row + Rows <= dot.shape.rows; row += Rows)
      multiply_tile<Rows, Vectors, IsWhole>(dot, row, column, prefetcher);
    if constexpr (Rows > 1) {
      if (row < dot.shape.rows)
        multiply_down<(Rows > 4 ? 4 : Rows / 2), Vectors, IsWhole>(dot, row, column, prefetcher);
    }
  }

  template <int Vectors = micro_vectors>
  static void multiply_panels(const PackedDot& dot, Prefetcher& prefetcher) {
    if constexpr (Vectors > 1) {
      if (dot.shape.columns < Vectors * width) return multiply_panels<Vectors / 2>(dot, prefetcher);
    }
    for (Index column = 0; column < dot.shape.columns; column += Index{Vectors} * width)
      multiply_down<(Vectors == micro_vectors ? micro_rows : 8), Vectors>(dot, 0, column, prefetcher);
  }
};

}  // namespace imbrex::tile::cpu::dots
