// Rounds blocks of 32 steps of K to bytes, for the products of few rows. Each lane of a vector has a block of its own.
//
// A float weight and its input both go through one Hadamard transform of 32 first. That leaves their product as it is,
// and spreads a large value over its block. A quantised weight is used as it is stored, so its input is not rotated.
//
// A block that is not finite, or whose size is extreme, gets a scale of NaN. That shows in every result which it
// touches, and few_rows.h computes those again in float.
#pragma once

#include <algorithm>

#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

constexpr Index byte_block = QuantizedMatrix::block_size, block_quads = byte_block / 4;

// A lane of a quad holds the bytes of four adjacent steps.
using Quads = isa::Bits[block_quads];

// Says what an input's bytes are multiplied by. A weight's byte is unsigned, and stands for itself less `zero_of`.
// The last two stand for a CodeTable's codes, whose pairs have the earlier weight in the lower or the upper half.
enum class WeightBytes : std::uint8_t { rotated, eight_bits, four_bits, low_first, high_first };

constexpr bool are_paired(WeightBytes bytes) { return bytes >= WeightBytes::low_first; }

// Bytes stand for the levels of 4-bit codes, which they miss by 0.8% in the root mean square.
constexpr std::uint8_t four_bit_bytes[16] = {0, 9, 17, 24, 30, 35, 40, 44, 48, 52, 56, 61, 66, 72, 79, 87};
constexpr float four_bit_unit = 0.249F;

constexpr std::uint32_t zero_of(WeightBytes bytes) { return bytes == WeightBytes::four_bits ? four_bit_bytes[8] : 128; }

// Without VNNI, x86 multiplies pairs of bytes into halves of a lane, so the first pair of each quad goes to one half
// and the second to the other. Widening those sums costs as much as the products. So the blocks are scaled until a
// whole block's sums fit into the halves, which coarsens them by a third at most. Stored 8-bit codes cannot be scaled.
constexpr bool block_fits_halves(WeightBytes bytes) { return bytes != WeightBytes::eight_bits && !are_paired(bytes); }

// Describes the instruction that the bytes are for.
struct ByteUnit {
  bool sums_in_halves;
  bool takes_unsigned_weights;  // Otherwise it takes them less 128.
};

// Takes a weight at step k to (weight - centre[k]) * factors[k]. It may be absent.
struct StepMap {
  const float *centre = nullptr, *factors = nullptr;

  StepMap from(Index k) const { return factors != nullptr ? StepMap{centre + k, factors + k} : StepMap{}; }
};

class BlockOfLanes {
 public:
  // Column i of `from` goes to lane i. Whatever is missing is zero.
  BlockOfLanes(AnyMatrix from, Index steps, Index lanes) {
    stage(from, steps, lanes, reinterpret_cast<float*>(values_), width);
    std::fill(values_ + steps, values_ + byte_block, Floats(0.F));
  }

  // These two read a whole block whose steps, or else whose lanes, are adjacent. They prefetch `ahead` elements on.
  template <class T>
  BlockOfLanes(Matrix<T> from, std::true_type /*has_adjacent_steps*/, Index ahead) {
    unrolled<byte_block / width>([&](auto part) {
      Floats square[width];
      unrolled<width>([&](auto lane) {
        const T* first = from.data + lane * from.column_stride + part * width;
        if (part * width * sizeof(T) % 64 == 0) prefetch(first, ahead);
        square[lane] = load(first);
      });
      transpose(square);
      unrolled<width>([&](auto k) { values_[part * width + k] = square[k]; });
    });
  }

  template <class T>
  BlockOfLanes(Matrix<T> from, std::false_type /*has_adjacent_steps*/, Index ahead) {
    unrolled<byte_block>([&](auto k) {
      prefetch(from.data, k * from.row_stride + ahead);
      values_[k] = load(from.data + k * from.row_stride);
    });
  }

  void apply(StepMap map) {
    unrolled<byte_block>([&](auto k) { values_[k] = (values_[k] - map.centre[k]) * map.factors[k]; });
  }

  // Puts the steps in the order in which paired codes are read: the lower half of each byte, and then the upper.
  void unzip(bool has_first_code_high) {
    Floats low[byte_block / 2], high[byte_block / 2];
    unrolled<byte_block / 2>([&](auto pair) {
      low[pair] = values_[2 * pair + (has_first_code_high ? 1 : 0)];
      high[pair] = values_[2 * pair + (has_first_code_high ? 0 : 1)];
    });
    unrolled<byte_block / 2>([&](auto i) { values_[i] = low[i], values_[byte_block / 2 + i] = high[i]; });
  }

  // Makes the values the square root of 32 times as large. The signs keep a block's mean from gathering in one place.
  void rotate() {
    constexpr std::uint32_t signs = 0x8dd4259f;
    unrolled<byte_block / 8>([&](auto group) {
      Floats x[8];
      unrolled<8>([&](auto i) {
        x[i] = (signs >> (8 * group + i) & 1U) != 0 ? -values_[8 * group + i] : values_[8 * group + i];
      });
      butterflies<8>(x);
      unrolled<8>([&](auto i) { values_[8 * group + i] = x[i]; });
    });
    unrolled<8>([&](auto place) {
      Floats x[4];
      unrolled<4>([&](auto i) { x[i] = values_[8 * i + place]; });
      butterflies<4>(x);
      unrolled<4>([&](auto i) { values_[8 * i + place] = x[i]; });
    });
  }

  // Returns the least scale at which every value is a byte. If `bounds_halves`, each half's norm also stays within 181
  // after rounding. By Cauchy-Schwarz, the products of two such halves then sum to under 2^15.
  Floats least_scale(bool bounds_halves) const {
    Floats largest[4] = {0.F, 0.F, 0.F, 0.F}, squares[4] = {0.F, 0.F, 0.F, 0.F};
    unrolled<byte_block>([&](auto k) {
      largest[k % 4] = max(largest[k % 4], abs(values_[k]));
      squares[k % 4] = fma(values_[k], values_[k], squares[k % 4]);
    });
    const Floats size = max(max(largest[0], largest[1]), max(largest[2], largest[3]));
    const Floats low = squares[0] + squares[1], high = squares[2] + squares[3];
    const Floats scale =
        bounds_halves ? max(size * (1.F / 127), sqrt(max(low, high)) * (1.F / 179)) : size * (1.F / 127);
    return where(low + high < infinity && (size > 1e-15F || size == 0.F), scale, from_bits(Bits(0x7fc00000U)));
  }

  // Returns the least scale at which a pair's products with unsigned bytes do not saturate a half.
  Floats scale_for_pairs() const {
    Floats largest = 0.F;
    unrolled<byte_block / 2>(
        [&](auto pair) { largest = max(largest, abs(values_[2 * pair] + values_[2 * pair + 1])); });
    return largest * (1.F / 127);
  }

  // Returns the least scale at which a half's products with the levels of 4-bit codes sum to under 2^15.
  Floats scale_for_four_bits() const {
    constexpr float most = 32767.F / zero_of(WeightBytes::four_bits) - 8;  // Rounding adds a half to each of 16.
    Floats sizes[2] = {0.F, 0.F};
    unrolled<byte_block>([&](auto k) { sizes[k / 2 % 2] = sizes[k / 2 % 2] + abs(values_[k]); });
    return max(sizes[0], sizes[1]) * (1 / most);
  }

  // Rounds to the nearest multiples of `scale`, as bytes with 128 added.
  void round(Floats scale, Quads& quads) const {
    const Floats inverse = inverse_of(scale);
    unrolled<block_quads>([&](auto quad) {
      const auto byte = [&](int i) { return to_bits(fma(values_[4 * quad + i], inverse, rounder)) << 8 * i; };
      constexpr std::uint32_t exponents = 0x4b400000U + (0x4b400000U << 8U);
      quads[quad] = (byte(0) + byte(1) + byte(2) + byte(3) + (0x80808080U - exponents)).raw;
    });
  }

  // Leaves what `round` misses.
  void subtract_rounded(Floats scale) {
    const Floats inverse = inverse_of(scale);
    for (Floats& value : values_) value = fma(fma(value, inverse, rounder) - rounder, -scale, value);
  }

 private:
  static constexpr float rounder = 0x1.8p23F;  // Added to it, an integer lies in a float's last bits.

  static Floats inverse_of(Floats scale) { return where(scale > 0.F, 1.F / scale, 0.F); }

  template <Index Count, Index Distance = 1>
  static void butterflies(Floats (&x)[Count]) {
    if constexpr (Distance < Count) {
      unrolled<Count / 2>([&](auto pair) {
        constexpr Index i = decltype(pair)::value / Distance * 2 * Distance + decltype(pair)::value % Distance;
        const Floats a = x[i], b = x[i + Distance];
        x[i] = a + b;
        x[i + Distance] = a - b;
      });
      butterflies<Count, 2 * Distance>(x);
    }
  }

  Floats values_[byte_block];
};

// `source` makes the block.
template <class... Source>
[[gnu::noinline]] IMBREX_FLATTEN Floats round_block_of_weights(ByteUnit unit, StepMap map, Quads& quads,
                                                               const Source&... source) {
  BlockOfLanes block(source...);
  if (map.factors != nullptr) block.apply(map);
  block.rotate();
  const Floats scale = from_bits((to_bits(block.least_scale(unit.sums_in_halves)) + 0xffffU) & 0xffff0000U);
  block.round(scale, quads);
  return scale;
}

// Rounds one block of each of some columns of B, and prefetches `ahead` elements on. It returns the blocks' scales,
// which bfloat16 holds exactly.
inline Floats round_weights(ByteUnit unit, const AnyMatrix& b, Index steps, Index columns, Index ahead, StepMap map,
                            Quads& quads) {
  if (steps < byte_block || columns < width) return round_block_of_weights(unit, map, quads, b, steps, columns);
  Floats scales = 0.F;
  with_elements(b, [&](auto matrix) {
    scales = b.row_stride == 1 ? round_block_of_weights(unit, map, quads, matrix, std::true_type{}, ahead)
                               : round_block_of_weights(unit, map, quads, matrix, std::false_type{}, ahead);
  });
  return scales;
}

}  // namespace imbrex::tile::cpu
