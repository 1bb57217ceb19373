// The bfloat16 instructions take a subnormal factor for zero, however large the other factor is. So a product that has
// one goes to fp32 multiply-adds, which read the same packed words.
#pragma once

#include "targets/dots/vector_unit.h"

namespace imbrex::tile::cpu::dots {

struct WidenedPairs : MultiplyAdd {
  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) {
    MultiplyAdd::accumulate(sum, a << 16, b << 16);
    MultiplyAdd::accumulate(sum, a & 0xffff0000U, b & 0xffff0000U);
  }
};

inline bool has_subnormals(Matrix<const float> packed, Index rows, Index words) {
  Bits found = 0U;
  const auto inspect = [&](Floats pairs) {
    // The first sum carries into a half's top bit unless it is zero, and the second only if it is normal.
    const Bits sizes = to_bits(pairs) & 0x7fff7fffU;
    found = found | ((sizes + 0x7fff7fffU) ^ (sizes + 0x7f807f80U));
  };
  for (Index row = 0; row < rows; ++row) {
    const float* line = packed.data + row * packed.row_stride;
    if (words < width) inspect(load_first(line, static_cast<int>(words)));
    for (Index word = 0; word + width <= words; word += width) inspect(load(line + word));
  }
  std::uint32_t lanes = 0;
  for (int lane = 0; lane < width; ++lane) lanes |= found.raw[lane];
  return (lanes & 0x80008000U) != 0;
}

template <class Unit>
constexpr DotUnit keeping_subnormals() {
  DotUnit unit = Unit::record(FactorType::bfloat16);
  unit.multiply = [](const PackedDot& dot, Prefetcher& prefetcher) {
    const Index words = dot.shape.size_k / TwoBFloat16::steps;
    if (has_subnormals(dot.left, dot.shape.rows, words) || has_subnormals(dot.right, words, dot.shape.columns))
      return VectorUnit<WidenedPairs, TwoBFloat16>::multiply(dot, prefetcher);
    Unit::multiply(dot, prefetcher);
  };
  return unit;
}

}  // namespace imbrex::tile::cpu::dots
