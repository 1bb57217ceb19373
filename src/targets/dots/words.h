// Packs the factors of a dot into words. The left one has a row of words for each line, and the right one a column.
#pragma once

#include <cstring>

#include "imbrex/tile/cpu/formats.h"
#include "imbrex/tile/cpu/shuffle.h"
#include "jit/triton/dot_unit.h"

namespace imbrex::tile::cpu::dots {

inline Bits load_words(const void* from) {
  isa::Bits words;
  std::memcpy(&words, from, sizeof words);
  return words;
}

inline Bits load_unsigned(const std::int8_t* from) {
  return isa::load_bytes(reinterpret_cast<const std::uint8_t*>(from));
}

inline Bits load_signed(const std::int8_t* from) { return (load_unsigned(from) ^ 0x80U) - 0x80U; }

// Each kind of word has `steps` elements. `along` makes a vector of words from one line's adjacent steps, and `across`
// makes one word for each of `width` adjacent lines.
template <class T>
struct OneFloat {
  using Element = T;
  static constexpr int steps = 1;

  static Bits along(const T* from) {
    if constexpr (std::is_integral_v<T>) {
      return to_bits(to_floats(load_signed(from)));
    } else {
      return to_bits(load(from));
    }
  }
  static Bits across(const T* from, Index /*step_stride*/) { return along(from); }
};

struct TwoBFloat16 {
  using Element = BFloat16;
  static constexpr int steps = 2;

  static Bits along(const BFloat16* from) { return load_words(from); }
  static Bits across(const BFloat16* from, Index step_stride) {
    return Bits(isa::load_shorts(from)) | Bits(isa::load_shorts(from + step_stride)) << 16;
  }
};

struct TwoInt16 {
  using Element = std::int8_t;
  static constexpr int steps = 2;

  static Bits along(const std::int8_t* from) {
    const Bits bytes = isa::load_shorts(from), spread = (bytes | bytes << 8) & 0x00ff00ffU;
    const Bits signs = spread & 0x00800080U;
    return spread | ((signs << 9) - (signs << 1));
  }
  static Bits across(const std::int8_t* from, Index step_stride) {
    return (load_signed(from) & 0xffffU) | load_signed(from + step_stride) << 16;
  }
};

struct FourBytes {
  using Element = std::int8_t;
  static constexpr int steps = 4;

  static Bits along(const std::int8_t* from) { return load_words(from); }
  static Bits across(const std::int8_t* from, Index step_stride) {
    const auto step = [&](int number) { return load_unsigned(from + number * step_stride) << 8 * number; };
    return step(0) | step(1) | step(2) | step(3);
  }
};

// Stores `vector(row, column)` for each vector of a matrix, or of its transpose if `is_turned`.
template <class Vector>
void store_vectors(Matrix<float> to, Index rows, Index columns, bool is_turned, Vector vector) {
  if (!is_turned) {
    for (Index row = 0; row < rows; ++row) {
      for (Index column = 0; column < columns; column += width) store(to.at(row, column), vector(row, column));
    }
    return;
  }
  for (Index row = 0; row < rows; row += width) {
    for (Index column = 0; column < columns; column += width) {
      Floats square[width];
      unrolled<width>([&](auto i) { square[i] = vector(std::min(row + i, rows - 1), column); });
      transpose(square);
      unrolled<width>([&](auto i) { store(to.at(column + i, row), square[i]); });
    }
  }
}

// A line of less than a vector of words is read past its end, and what lies there goes to words that are not used.
// `Flip` is the bits to invert in each word.
template <class Words, bool IsLeft, std::uint32_t Flip = 0>
IMBREX_FLATTEN void pack(const triton::Factor& factor, Matrix<float> to) {
  const Matrix<const typename Words::Element> from{static_cast<const typename Words::Element*>(factor.data),
                                                   factor.line_stride, factor.step_stride};
  const Index words = factor.size_k / Words::steps;
  to.column_stride = 1;  // The compiler gains by knowing it.
  if (from.column_stride == 1) {
    store_vectors(to, factor.lines, words, !IsLeft, [from](Index line, Index word) {
      return from_bits(Words::along(from.at(line, 0) + word * Words::steps) ^ Flip);
    });
  } else {
    store_vectors(to, words, factor.lines, IsLeft, [from](Index word, Index line) {
      return from_bits(Words::across(from.at(0, word * Words::steps) + line, from.column_stride) ^ Flip);
    });
  }
}

}  // namespace imbrex::tile::cpu::dots
