// Rounds the rows of an input to bytes, for the kernels of byte_kernel.h.
#pragma once

#include "imbrex/tile/cpu/gemm/byte_blocks.h"

namespace imbrex::tile::cpu {

// One block of one row, in signed bytes.
struct InputBlock {
  std::uint32_t quads[block_quads];
  std::uint32_t offset;  // It starts the sum, or each half of it, and cancels what the weights' zero adds.
  float scale;
};

// A row is rounded in one pass, or in two, of which the second takes what the first has missed. The kernels treat each
// pass as a row of its own.
struct InputBytes {
  InputBlock* data = nullptr;  // They lie by block of K, then by pass, then by row.
  Index rows = 0, passes = 0, blocks = 0;

  Index all_rows() const { return passes * rows; }
  InputBlock* at(Index block) const { return data + block * all_rows(); }
};

// Returns the scales of an input's blocks. They are NaN wherever `least_scale` is.
inline Floats input_scale(const BlockOfLanes& block, ByteUnit unit, WeightBytes weights) {
  const Floats scale = block.least_scale(unit.sums_in_halves && weights == WeightBytes::rotated);
  if (!unit.sums_in_halves) return scale;
  const Floats other = weights == WeightBytes::four_bits ? block.scale_for_four_bits() : block.scale_for_pairs();
  return where(other > scale, other, scale);
}

// The quads still have 128 added to each byte.
inline Bits input_offset(const Quads& quads, ByteUnit unit, WeightBytes weights) {
  Bits halves = 0U;
  for (const Bits quad : quads) halves = halves + (quad & 0x00ff00ffU) + (quad >> 8 & 0x00ff00ffU);
  const Bits low = (halves & 0xffffU) - 128 * byte_block / 2, high = (halves >> 16) - 128 * byte_block / 2;
  const std::uint32_t factor = (unit.takes_unsigned_weights ? 0U : 128U) - zero_of(weights);
  if (!unit.sums_in_halves || !block_fits_halves(weights)) return (low + high) * factor;
  return (low * factor & 0xffffU) | high * factor << 16;
}

// Writes lane i of each vector to the block `to[i]`.
inline void scatter(const Quads& quads, Bits offsets, Floats scales, InputBlock* const* to, int lanes) {
  constexpr Index words = sizeof(InputBlock) / sizeof(float);
  unrolled<ceil_div(words, width)>([&](auto part) {
    constexpr Index first = decltype(part)::value * width;
    Floats square[width];
    unrolled<width>([&](auto i) {
      constexpr Index word = first + decltype(i)::value;
      if constexpr (word < block_quads) {
        square[i] = from_bits(Bits(quads[word]) ^ 0x80808080U);
      } else {
        square[i] = word == block_quads ? from_bits(offsets) : scales;
      }
    });
    transpose(square);
    for (int lane = 0; lane < lanes; ++lane) {
      std::memcpy(reinterpret_cast<char*>(to[lane]) + first * sizeof(float), &square[lane],
                  std::min<Index>(width, words - first) * sizeof(float));
    }
  });
}

// Fills some rows of `input`. Its first row is at `values`, and the rows follow each other in whole blocks.
[[gnu::noinline]] IMBREX_FLATTEN inline void round_input(ByteUnit unit, WeightBytes weights, const float* values,
                                                         Span rows, const InputBytes input) {
  const float factor = weights == WeightBytes::rotated     ? 1.F / byte_block
                       : weights == WeightBytes::four_bits ? four_bit_unit
                                                           : 1;
  const Index end = rows.end() * input.blocks;
  for (Index first = rows.first * input.blocks, row = rows.first, place = 0; first < end; first += width) {
    const int lanes = lanes_from(first, end);
    InputBlock* to[width];
    for (int lane = 0; lane < lanes; ++lane) {
      to[lane] = input.at(place) + row;
      if (++place == input.blocks) place = 0, ++row;
    }
    const Matrix<const float> from{values + first * byte_block, 1, byte_block};
    BlockOfLanes block = lanes == width ? BlockOfLanes(from, std::true_type{}, /*ahead=*/3 * byte_block * width)
                                        : BlockOfLanes(any(from), byte_block, lanes);
    if (weights == WeightBytes::rotated) block.rotate();
    if (are_paired(weights)) block.unzip(/*has_first_code_high=*/weights == WeightBytes::high_first);
    for (Index pass = 1;; ++pass) {
      const Floats scale = input_scale(block, unit, weights);
      Quads quads;
      block.round(scale, quads);
      scatter(quads, input_offset(quads, unit, weights), scale * factor, to, lanes);
      if (pass == input.passes) break;
      block.subtract_rounded(scale);
      for (int lane = 0; lane < lanes; ++lane) to[lane] += input.rows;
    }
  }
}

}  // namespace imbrex::tile::cpu
