// Imitates AVX-512's shapes and matrix instructions in the compiler's own vectors, so that any machine can test them.
#pragma once

#include "imbrex/tile/cpu/isa/avx512_shapes.h"
#include "imbrex/tile/cpu/isa/plain_arithmetic.h"

namespace imbrex::tile::cpu::isa {

struct Int16Pairs {
  static constexpr const char* name = "emulated int16";
  static bool is_supported() { return true; }
  static bool pays() { return true; }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    using Ints = std::int32_t __attribute__((vector_size(sizeof(Bits))));
    const auto high = [](Bits x) { return reinterpret_cast<Bits>(reinterpret_cast<Ints>(x) >> 16); };
    sum += high(a) * high(b) + high(a << 16) * high(b << 16);
  }
};

struct BFloat16Pairs {
  static constexpr const char* name = "emulated bfloat16";
  static bool is_supported() { return true; }
  static bool pays() { return true; }
  static void accumulate(Bits& sum, Bits a, Bits b) {
    const auto floats = [](Bits x) { return reinterpret_cast<Floats>(x); };
    const auto high = [&](Bits x) { return floats(x & 0xffff0000U); };
    sum = reinterpret_cast<Bits>(floats(sum) + high(a) * high(b) + high(a << 16) * high(b << 16));
  }
};

using FewRowsAtoms = List<>;
using Int8Atoms = List<>;
using ExactQuadAtoms = List<>;
using Int16Atoms = List<Int16Pairs>;
using BFloat16Atoms = List<BFloat16Pairs>;

}  // namespace imbrex::tile::cpu::isa
