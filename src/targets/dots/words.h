// Packs the factors of a dot into words. The left one has a row of words for each line, and the right one a column.
#pragma once

#include <array>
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
// makes one word for each of `width` adjacent lines, from a row for each step.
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
  static Bits across(const T* const* rows, Index line) { return along(rows[0] + line); }
};

struct TwoBFloat16 {
  using Element = BFloat16;
  static constexpr int steps = 2;

  static Bits along(const BFloat16* from) { return load_words(from); }
  static Bits across(const BFloat16* const* rows, Index line) {
    return Bits(isa::load_shorts(rows[0] + line)) | Bits(isa::load_shorts(rows[1] + line)) << 16;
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
  static Bits across(const std::int8_t* const* rows, Index line) {
    return (load_signed(rows[0] + line) & 0xffffU) | load_signed(rows[1] + line) << 16;
  }
};

struct FourBytes {
  using Element = std::int8_t;
  static constexpr int steps = 4;

  static Bits along(const std::int8_t* from) { return load_words(from); }
  static Bits across(const std::int8_t* const* rows, Index line) {
    const auto step = [&](int number) { return load_unsigned(rows[number] + line) << 8 * number; };
    return step(0) | step(1) | step(2) | step(3);
  }
};

// Stores a matrix, or its transpose if `is_turned`. `row_of(row)` returns a function from a column to its vector.
template <class RowOf>
void store_vectors(Matrix<float> to, Index rows, Index columns, bool is_turned, RowOf row_of) {
  if (!is_turned) {
    for (Index row = 0; row < rows; ++row) {
      const auto vector_at = row_of(row);
      for (Index column = 0; column < columns; column += width) store(to.at(row, column), vector_at(column));
    }
    return;
  }
  for (Index row = 0; row < rows; row += width) {
    for (Index column = 0; column < columns; column += width) {
      Floats square[width];
      unrolled<width>([&](auto i) { square[i] = row_of(std::min(row + i, rows - 1))(column); });
      transpose(square);
      unrolled<width>([&](auto i) { store(to.at(column + i, row), square[i]); });
    }
  }
}

// A line of less than a vector of words is read past its end, and what lies there goes to words that are not used.
// `Flip` is the bits to invert in each word.
template <class Words, bool IsLeft, std::uint32_t Flip = 0>
IMBREX_FLATTEN void pack(const triton::Factor& factor, Matrix<float> to) {
  using Element = typename Words::Element;
  const Index words = factor.size_k / Words::steps;
  to.column_stride = 1;  // The compiler gains by knowing it.
  if (factor.has_adjacent_lines) {
    store_vectors(to, words, factor.lines, IsLeft, [from = factor.rows](Index word) {
      std::array<const Element*, Words::steps> rows{};
      unrolled<Words::steps>([&](auto i) { rows[i] = from.template at<Element>(word * Words::steps + i); });
      return [rows](Index line) { return from_bits(Words::across(rows.data(), line) ^ Flip); };
    });
  } else {
    store_vectors(to, factor.lines, words, !IsLeft, [from = factor.rows](Index line) {
      const auto* row = from.template at<Element>(line);
      return [row](Index word) { return from_bits(Words::along(row + word * Words::steps) ^ Flip); };
    });
  }
}

}  // namespace imbrex::tile::cpu::dots
