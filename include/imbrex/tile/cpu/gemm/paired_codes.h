// Reads the weights that other libraries quantise, such as MXFP4 and NF4, where they lie. A CodeTable describes them.
#pragma once

#include <algorithm>
#include <array>
#include <limits>

#include "imbrex/tile/cpu/cursor.h"
#include "imbrex/tile/cpu/shuffle.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

constexpr Index block_vectors = QuantizedMatrix::block_size / width;
using BlockOfFloats = Floats[block_vectors];

// It holds the scale that each byte stands for.
inline constexpr std::array<float, 256> power_scales = [] {
  std::array<float, 256> scales{0x1p-127F};
  for (std::size_t byte = 1; byte < 255; ++byte) scales[byte] = 2 * scales[byte - 1];
  scales[255] = std::numeric_limits<float>::quiet_NaN();
  return scales;
}();

// Decodes one block after another. A word of 32 bits holds eight codes, so each lane shifts its own code out of a word
// and then looks its level up.
class PairedBlocks {
 public:
  PairedBlocks(const QuantizedMatrix& matrix, Index first)
      : bytes_(matrix.block(first)),
        scales_(matrix.scales),
        number_(first),
        scale_shift_(matrix.scale_shift),
        has_power_scales_(matrix.table->has_power_scales),
        shifts_(((Bits::lane_numbers() & 7U) ^ (matrix.table->has_first_code_high ? 1U : 0U)) << 2) {
    unrolled<parts>([&](auto part) { levels_[part] = load(matrix.table->levels + part * width); });
  }

  const std::uint8_t* bytes() const { return bytes_; }

  void next(BlockOfFloats& values) {
    const Floats scale = scale_at(number_++ >> scale_shift_);
    unrolled<block_vectors>([&](auto i) {
      const Bits codes = codes_from(i * width);
      values[i] = look_up(levels_[0] * scale, codes);
      unrolled<parts - 1>([&](auto part) {
        const Mask is_in_part = (codes & std::uint32_t{16 - width}) == static_cast<std::uint32_t>((part + 1) * width);
        values[i] = where(is_in_part, look_up(levels_[part + 1] * scale, codes), values[i]);
      });
    });
    bytes_ += QuantizedMatrix::paired_block_bytes;
  }

 private:
  static constexpr Index parts = 16 / width;  // The levels fill so many vectors.

  float scale_at(Index place) const {
    return has_power_scales_ ? power_scales[static_cast<const std::uint8_t*>(scales_)[place]]
                             : static_cast<const float*>(scales_)[place];
  }

  Floats word_with(Index code) const {
    std::uint32_t word = 0;
    std::memcpy(&word, bytes_ + code / 2, width < 8 ? width / 2 : sizeof word);
    return from_bits(Bits(word));
  }

  // Returns a vector of the block's codes, each in the lowest four bits of its lane.
  Bits codes_from(Index first) const {
    const Floats words = width > 8 ? where(first_lanes(8), word_with(first), word_with(first + 8)) : word_with(first);
    return to_bits(words).raw >> shifts_.raw;
  }

  const std::uint8_t* bytes_;
  const void* scales_;
  Index number_;
  int scale_shift_;
  bool has_power_scales_;
  Bits shifts_;
  Floats levels_[parts];
};

// Returns the scales of `width` blocks in a row, for the products in int8. Those past the matrix's end have any value.
// The least power comes out as zero, and NaN as infinity.
inline Floats scales_from(const QuantizedMatrix& matrix, Index first) {
  const Index all_scales = ((matrix.rows * matrix.blocks - 1) >> matrix.scale_shift) + 1;
  const Index place = std::min(first >> matrix.scale_shift, all_scales - 1);
  const int count = lanes_from(place, all_scales);
  // Each lane has a slow stream of scales beside that of its codes, which the hardware does not follow.
  prefetch(static_cast<const char*>(matrix.scales), place * matrix.table->scale_bytes() + 128);
  Floats scales = 0.F;
  if (matrix.table->has_power_scales) {
    const std::uint8_t* bytes = static_cast<const std::uint8_t*>(matrix.scales) + place;
    std::uint8_t last[width] = {};
    if (count < width) std::copy_n(bytes, count, last);
    scales = from_bits(to_bits(load(count < width ? last : bytes) + 0x1p23F) << 23);
  } else {
    scales = load_first(static_cast<const float*>(matrix.scales) + place, count);
  }
  const auto skipped = static_cast<std::uint32_t>(first & ((Index{1} << matrix.scale_shift) - 1));
  return look_up(scales, (Bits::lane_numbers() + skipped) >> matrix.scale_shift);
}

inline void decode_nested_scales(const Context& context, const NestedScalesWork& work) {
  constexpr Index group_size = NestedScalesWork::group_size;
  for_each_span(context, work.count, 16 * group_size, /*cost=*/4, [&](Span all) {
    for (Index first = all.first; first < all.end(); first += group_size) {
      const float factor = work.factors[first / group_size], offset = work.offset;
      const Index end = std::min(all.end(), first + group_size);
      std::transform(work.codes + first, work.codes + end, work.scales + first,
                     [=, levels = work.levels](std::uint8_t code) { return levels[code] * factor + offset; });
    }
  });
}

}  // namespace imbrex::tile::cpu
