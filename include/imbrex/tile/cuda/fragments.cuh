// Brings an MMA atom's operands from shared memory or from earlier sums. "Lanes" here are rows of A or columns of B.
#pragma once

#include "imbrex/tile/cuda/mma_atoms.cuh"

namespace imbrex::tile::cuda {

// How an operand lies in its tile.
enum class Lines : std::uint8_t {
  k_major,
  mn_major,
  mn_major_paired  // for a B that meets `accumulator_as_a`
};

// Which of the 16 x 8 sums a thread holds in `at[i]`.
IMBREX_DEVICE unsigned row_of_sum(int i) { return lane_number() / 4 + i / 2 * 8; }
IMBREX_DEVICE unsigned column_of_sum(int i) { return lane_number() % 4 * 2 + i % 2; }

// The two adjacent ones from `at[i]` on.
IMBREX_DEVICE void write_pair(void* to, const Accumulator& sums, int i) {
  write(static_cast<Words<2>*>(to), Words<2>{{to_bits(sums.at[i]), to_bits(sums.at[i + 1])}});
}

// 16 lanes by one MMA atom's K, in quarters. A takes the lanes' halves first, and B those of K.
template <bool IsA, Lines How, class Tile>
IMBREX_DEVICE Words<4> load_quarters(Tile tile, unsigned lane, unsigned k) {
  const auto lane_half = [](unsigned quarter) { return IsA ? quarter % 2 : quarter / 2; };
  const auto k_half = [](unsigned quarter) { return IsA ? quarter / 2 : quarter % 2; };
  const unsigned quarter = lane_number() / 8, line = lane_number() % 8;
  if constexpr (How == Lines::k_major) {
    return load_matrices<false>(
        tile.at(lane + 8 * lane_half(quarter) + line, k + Tile::chunk_columns * k_half(quarter)));
  } else if constexpr (sizeof(typename Tile::Element) == 2) {
    return load_matrices<true>(tile.at(k + 8 * k_half(quarter) + line, lane + 8 * lane_half(quarter)));
  } else {  // `ldmatrix` cannot transpose floats
    const unsigned step = lane_number() % 4;
    Words<4> quarters;
    IMBREX_UNROLL
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned row = How == Lines::mn_major ? step + 4 * k_half(i) : 2 * step + k_half(i);
      quarters.at[i] = to_bits(tile.element(k + row, lane + 8 * lane_half(i) + lane_number() / 4));
    }
    return quarters;
  }
}

template <class Atom, Lines How, class Tile>
IMBREX_DEVICE auto load_a(Tile tile, unsigned row, unsigned k) {
  return Atom::prepare(load_quarters<true, How>(tile, row, k));
}

// Loads B's fragments for two neighbouring tiles of sums.
template <class Atom, Lines How, class Tile>
IMBREX_DEVICE auto load_b(Tile tile, unsigned column, unsigned k) {
  const Words<4> both = load_quarters<false, How>(tile, column, k);
  const auto left = Atom::prepare(Words<2>{{both.at[0], both.at[1]}});
  return Pair<std::decay_t<decltype(left)>>{left, Atom::prepare(Words<2>{{both.at[2], both.at[3]}})};
}

template <class Atom, class A, class B>
IMBREX_DEVICE void multiply_pair(Accumulator* two, A a, Pair<B> b) {
  Atom::multiply(two[0], a, b.first);
  Atom::multiply(two[1], a, b.second);
}

// One MMA atom's K of a row of sums. No thread needs another's: for floats, K is just taken in another order.
template <class Atom>
IMBREX_DEVICE auto accumulator_as_a(const Accumulator* sums) {
  using T = typename Atom::Element;
  Words<4> a;
  IMBREX_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int row = i % 2 * 2;
    if constexpr (std::is_same_v<T, float>) {
      a.at[i] = to_bits(sums->at[row + i / 2]);
    } else {
      a.at[i] = narrow(T{}, {sums[i / 2].at[row], sums[i / 2].at[row + 1]});
    }
  }
  return Atom::prepare(a);
}

}  // namespace imbrex::tile::cuda
