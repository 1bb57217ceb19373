// The register tile for instructions that multiply pairs of 16-bit numbers: two steps of the depth in each lane.
//
// A unit is such an instruction: `accumulate(sum, a, b)`, and `pays()` if this processor has it and it beats floats.
#pragma once

#include "imbrex/tile/cpu/micro_kernel.h"

namespace imbrex::tile::cpu {

// The depth over which a row of A or a column of B has one scale. Rounding error grows with its square root.
constexpr Index scale_depth = 256;

constexpr Index padded_depth = Index{2} * isa::micro_unroll;  // a block ends with zeros up to a multiple of this

// A panel of `Lanes` rows or columns is a run of these blocks along the depth.
template <Index Lanes>
struct alignas(64) PairBlock {
  float steps[round_up(Lanes, line_floats)];  // what one unit of each lane's numbers is worth
  float pairs[scale_depth / 2 * Lanes];       // their bits; each step of the depth has adjacent lanes
};

struct PairProduct {
  const PairBlock<micro_rows>* a;
  const PairBlock<panel_columns>* b;
  Matrix<float> c;
  Index depth;
  Matrix<const float> addend;
};

struct Int16Sums {
  static Floats value(Bits sum) { return __builtin_convertvector(reinterpret_cast<Mask::Raw>(sum.raw), isa::Floats); }
};

struct FloatSums {
  static Floats value(Bits sum) { return from_bits(sum); }
};

// One whole tile, for one block of the depth.
template <class Unit, class Sums>
IMBREX_FLATTEN void pair_kernel(const PairProduct& product, Lookahead& lookahead) {
  constexpr Index unroll = padded_depth / 2;
  const float* a = product.a->pairs;
  const float* b = product.b->pairs;
  isa::Bits sums[micro_rows][micro_vectors];
  unrolled<micro_rows>([&](auto i) { unrolled<micro_vectors>([&](auto j) { sums[i][j] = isa::Bits{}; }); });

  Lookahead::Run run = lookahead.resume();
  for (Index left = product.depth; left > 0; left -= padded_depth) {
    lookahead.step(run);
    unrolled<unroll>([&](auto /*number*/) {
      isa::Bits columns[micro_vectors];  // NOLINT(misc-const-correctness)
      unrolled<micro_vectors>([&](auto j) { columns[j] = to_bits(load(b + j * width)).raw; });
      unrolled<micro_rows>([&](auto i) {
        std::uint32_t pair = 0;
        std::memcpy(&pair, a + i, sizeof pair);
        const Bits element = pair;
        unrolled<micro_vectors>([&](auto j) { Unit::accumulate(sums[i][j], element.raw, columns[j]); });
      });
      a += micro_rows;
      b += panel_columns;
    });
  }
  lookahead.pause(run);

  Matrix<float> c = product.c;
  Matrix<const float> addend = product.addend;
  unrolled<micro_rows>([&](auto i) {
    const Floats row_step = product.a->steps[i];
    unrolled<micro_vectors>([&](auto j) {
      const Floats scaled = Sums::value(sums[i][j]) * load(product.b->steps + j * width);
      store(c.data + j * width, fma(scaled, row_step, load(addend.data + j * width)));
    });
    c.data += c.row_stride;
    addend.data += addend.row_stride;
    hide(c.data);
    hide(addend.data);
  });
}

// A row of `tiles` whole tiles, whose panels of B are `panel_stride` blocks apart.
using PairRow = void (*)(PairProduct product, Index tiles, Index panel_stride, Lookahead& lookahead);

template <class Unit, class Sums>
IMBREX_FLATTEN void multiply_pairs(PairProduct product, Index tiles, Index panel_stride, Lookahead& lookahead) {
  alignas(64) static constexpr float zeros[panel_columns] = {};
  for (Index tile = 0; tile < tiles; ++tile) {
    const Matrix<float> c = product.c.from(0, tile * panel_columns);
    PairProduct block{product.a, product.b + tile * panel_stride, c, 0, {zeros, 0, 1}};
    if (product.addend.data != nullptr) block.addend = product.addend.from(0, tile * panel_columns);
    for (Index left = product.depth; left > 0; left -= scale_depth, ++block.a, ++block.b) {
      block.depth = std::min(left, scale_depth);
      pair_kernel<Unit, Sums>(block, lookahead);
      block.addend = c;
    }
  }
}

// Compares a unit with plain arithmetic, on small whole numbers that both formats hold exactly.
template <class Unit, class Sums>
bool is_sound() {
  const auto number = [](Index seed) { return static_cast<float>(seed * 37 % 201 - 100); };
  const auto pair = [&](Index seed) {
    const auto half = [](float x) -> std::uint32_t {
      return std::is_same_v<Sums, FloatSums> ? tile::to_bits(x) >> 16 : static_cast<std::uint16_t>(static_cast<int>(x));
    };
    return half(number(seed)) | half(number(seed + 1)) << 16;
  };
  isa::Bits sum = {}, a = {}, b = {};
  for (int lane = 0; lane < width; ++lane) a[lane] = pair(lane), b[lane] = pair(lane + 50);
  Unit::accumulate(sum, a, b);
  Unit::accumulate(sum, b, b);
  for (int lane = 0; lane < width; ++lane) {
    const float low = number(lane + 50), high = number(lane + 51);
    if (Sums::value(sum).raw[lane] != (number(lane) + low) * low + (number(lane + 1) + high) * high) return false;
  }
  return true;
}

// The first unit that pays and is sound, or null.
template <class Sums, class... Units>
PairRow choose_unit(List<Units...> /*units*/) {
  PairRow chosen = nullptr;
  ((chosen = chosen == nullptr && Units::pays() && is_sound<Units, Sums>() ? multiply_pairs<Units, Sums> : chosen),
   ...);
  return chosen;
}

inline PairRow int16_unit() {
  static const PairRow unit = choose_unit<Int16Sums>(isa::Int16Units{});
  return unit;
}

inline PairRow bfloat16_unit() {
  static const PairRow unit = choose_unit<FloatSums>(isa::BFloat16Units{});
  return unit;
}

}  // namespace imbrex::tile::cpu
