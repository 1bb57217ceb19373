// The units of this instruction set for `tl.dot`, and the test that each must pass before it is used.
#pragma once

#include <array>
#include <vector>

#include "targets/dots/subnormals.h"
#include "targets/dots/vector_unit.h"

#if defined(__AVX512F__) && !defined(IMBREX_WIDE_SHAPES)
#include "targets/dots/amx_unit.h"
#elif defined(IMBREX_NEON)
#include "imbrex/tile/cpu/isa/mmla.h"
#include "imbrex/tile/cpu/isa/sdot.h"
#endif

namespace imbrex::tile::cpu::dots {

// The fastest unit of each type comes first, and the last of each can run anywhere.
template <class... Quads, class... Int16Pairs, class... BFloat16Pairs>
constexpr auto units_of(List<Quads...> /*atoms*/, List<Int16Pairs...> /*atoms*/, List<BFloat16Pairs...> /*atoms*/) {
  return std::array{
#if defined(__AVX512F__) && !defined(IMBREX_WIDE_SHAPES)
      AmxUnit<AmxInt8, FourBytes>::record(FactorType::int8),
      keeping_subnormals<AmxUnit<AmxBFloat16, TwoBFloat16>>(),
#elif defined(IMBREX_NEON)
      keeping_subnormals<VectorUnit<BfdotPairs, TwoBFloat16>>(),
#endif
      VectorUnit<Quads, FourBytes, Quads::takes_unsigned_a>::record(FactorType::int8)...,
      VectorUnit<Int16Pairs, TwoInt16>::record(FactorType::int8)...,
      keeping_subnormals<VectorUnit<BFloat16Pairs, TwoBFloat16>>()...,
      VectorUnit<MultiplyAdd, OneFloat<std::int8_t>>::record(FactorType::int8),
      VectorUnit<MultiplyAdd, OneFloat<BFloat16>>::record(FactorType::bfloat16),
      VectorUnit<MultiplyAdd, OneFloat<Float16>>::record(FactorType::float16),
      VectorUnit<MultiplyAdd, OneFloat<float>>::record(FactorType::float32)};
}

inline constexpr auto units = units_of(isa::ExactQuadAtoms{}, isa::Int16Atoms{}, isa::BFloat16Atoms{});

// One product of whole numbers, whose sums are exact in every type.
struct Trial {
  triton::DotShape shape = {32, 32, 64};
  bool left_has_adjacent_lines = false, right_has_adjacent_lines = true, adds = true;
};

template <class Element>
bool multiplies_rightly(const DotUnit& unit, const Trial& trial, Element (*element_of)(int)) {
  const auto [rows, columns, size_k] = trial.shape;
  const int range = unit.type == FactorType::int8 ? 256 : 16;
  const auto number = [&](Index line, Index k, Index seed) {
    return static_cast<int>((line * line + seed * k + line * k / 3) % range - range / 2);
  };
  const auto packed = [&](auto pack_factor, int lines, bool has_adjacent_lines, Index seed, Index stride) {
    std::vector<Element> elements(Index{lines} * trial.shape.size_k + 64);
    const Index line_stride = has_adjacent_lines ? 1 : trial.shape.size_k, step_stride = has_adjacent_lines ? lines : 1;
    for (Index i = 0; i < Index{lines} * trial.shape.size_k; ++i)
      elements[i % lines * line_stride + i / lines * step_stride] = element_of(number(i % lines, i / lines, seed));
    std::vector<float> words(elements.size());
    const triton::FactorRows from{elements.data(), has_adjacent_lines ? step_stride : line_stride};
    pack_factor({from, has_adjacent_lines, lines, trial.shape.size_k}, {words.data(), stride, 1});
    return words;
  };
  const std::vector<float> left = packed(unit.pack_left, rows, trial.left_has_adjacent_lines, 7, size_k);
  const std::vector<float> right = packed(unit.pack_right, columns, trial.right_has_adjacent_lines, 11, columns);
  const auto word_of = [&](int sum) {
    return unit.type == FactorType::int8 ? static_cast<std::uint32_t>(sum) : tile::to_bits(static_cast<float>(sum));
  };
  std::vector<float> sums(Index{rows} * columns, tile::from_bits(word_of(5)));
  Prefetcher prefetcher;
  unit.multiply(
      {{sums.data(), columns, 1}, {left.data(), size_k, 1}, {right.data(), columns, 1}, trial.shape, trial.adds},
      prefetcher);
  for (Index i = 0; i < Index{rows} * columns; ++i) {
    int exact = trial.adds ? 5 : 0;
    for (Index k = 0; k < size_k; ++k) exact += number(i / columns, k, 7) * number(i % columns, k, 11);
    if (tile::to_bits(sums[i]) != word_of(exact)) return false;
  }
  return true;
}

template <class Half>
Half half_of(int x) {
  return {static_cast<std::uint16_t>(Half::narrow(static_cast<float>(x)))};
}

inline bool passes(const DotUnit& unit, const Trial& trial = {}) {
  switch (unit.type) {
    case FactorType::float16: return multiplies_rightly(unit, trial, half_of<Float16>);
    case FactorType::bfloat16: return multiplies_rightly(unit, trial, half_of<BFloat16>);
    case FactorType::int8: return multiplies_rightly(unit, trial, +[](int x) { return static_cast<std::int8_t>(x); });
    default: return multiplies_rightly(unit, trial, +[](int x) { return static_cast<float>(x); });
  }
}

}  // namespace imbrex::tile::cpu::dots
