// `mma.sync`. Products are exact and a sum is cut towards zero, as studies of the hardware have found.
#include "sim/cuda/block.h"
#include "sim/cuda/instructions.h"
#include "sim/cuda/layouts.h"
#include "sim/cuda/numbers.h"

namespace imbrex::sim::cuda {
namespace {

using tile::cuda::Accumulator;
using tile::cuda::Tf32;
using tile::cuda::Words;

template <int Registers>
struct Fragments {
  Accumulator* c;
  Words<2 * Registers> a;
  Words<Registers> b;
};

template <class T>
float element(const std::uint32_t* words, int value) {
  if constexpr (std::is_same_v<T, Tf32>) {
    return tile::from_bits(words[value] & ~0x1fffU);
  } else {
    return static_cast<float>(T{static_cast<std::uint16_t>(words[value / 2] >> (value % 2 * 16))});
  }
}

template <class T, int Registers>
void multiply_for_warp(const Arguments& lanes) {
  constexpr int packed = std::is_same_v<T, Tf32> ? 1 : 2, values = Registers * packed, size_k = 4 * values;
  ++Block::current().device().counters.matrix_products;
  const auto of = [&](int lane) -> auto& { return *static_cast<Fragments<Registers>*>(lanes[lane]); };
  double a[16][size_k], b[size_k][8], product[16][8] = {};
  for (int lane = 0; lane < warp_width; ++lane) {
    for (int value = 0; value < 2 * values; ++value) {
      const Cell cell = cell_of_a(lane, value, packed);
      a[cell.row][cell.column] = element<T>(of(lane).a.at, value);
    }
    for (int value = 0; value < values; ++value) {
      const Cell cell = cell_of_b(lane, value, packed);
      b[cell.row][cell.column] = element<T>(of(lane).b.at, value);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < size_k; ++k) {
      for (int column = 0; column < 8; ++column) product[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < warp_width; ++lane) {
    for (int value = 0; value < 4; ++value) {
      const Cell cell = cell_of_c(lane, value);
      float& sum = of(lane).c->at[value];
      sum = towards_zero(sum + product[cell.row][cell.column]);
    }
  }
}

template <class T, int Registers>
void multiply(int least_architecture, Fragments<Registers> fragments) {
  const Block& block = Block::current();
  if (block.device().architecture < least_architecture)
    block.fail("this mma.sync needs sm_" + std::to_string(least_architecture));
  block.meet_warp(multiply_for_warp<T, Registers>, &fragments);
}

struct QuadpairFragments {
  Accumulator* c;
  Pair<Words<2>> operands;
  Pair<bool> transposes;
};

void multiply_for_quadpairs(const Arguments& lanes) {
  ++Block::current().device().counters.matrix_products;
  double a[4][8][4], b[4][8][4];
  for (int lane = 0; lane < warp_width; ++lane) {
    const auto& own = *static_cast<QuadpairFragments*>(lanes[lane]);
    for (int value = 0; value < 4; ++value) {
      const Cell of_a = cell_of_quadpair_operand(lane, value, own.transposes.first);
      const Cell of_b = cell_of_quadpair_operand(lane, value, own.transposes.second);
      a[quadpair_of(lane)][of_a.row][of_a.column] = element<tile::Float16>(own.operands.first.at, value);
      b[quadpair_of(lane)][of_b.row][of_b.column] = element<tile::Float16>(own.operands.second.at, value);
    }
  }
  for (int lane = 0; lane < warp_width; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Cell cell = cell_of_quadpair_sums(lane, value);
      float& sum = static_cast<QuadpairFragments*>(lanes[lane])->c[value / 4].at[value % 4];
      double exact = sum;
      for (int k = 0; k < 4; ++k) exact += a[quadpair_of(lane)][cell.row][k] * b[quadpair_of(lane)][cell.column][k];
      sum = towards_zero(exact);
    }
  }
}

}  // namespace

void quadpair_mma(Accumulator* c, Pair<Words<2>> operands, Pair<bool> transposes) {
  QuadpairFragments fragments{c, operands, transposes};
  Block::current().meet_warp(multiply_for_quadpairs, &fragments);
}

}  // namespace imbrex::sim::cuda

namespace imbrex::tile::cuda {

using sim::cuda::multiply;

void mma(BFloat16 /*type*/, Accumulator& c, Words<4> a, Words<2> b) { multiply<BFloat16, 2>(ampere, {&c, a, b}); }
void mma(Float16 /*type*/, Accumulator& c, Words<4> a, Words<2> b) { multiply<Float16, 2>(ampere, {&c, a, b}); }
void mma(Tf32 /*type*/, Accumulator& c, Words<4> a, Words<2> b) { multiply<Tf32, 2>(ampere, {&c, a, b}); }
void mma(Float16 /*type*/, Accumulator& c, Words<2> a, Words<1> b) { multiply<Float16, 1>(turing, {&c, a, b}); }

}  // namespace imbrex::tile::cuda
