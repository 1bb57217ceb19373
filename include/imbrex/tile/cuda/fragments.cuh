// Brings a unit's operands from shared memory or from earlier sums. "Lanes" here are rows of A or columns of B.
#pragma once

#include "imbrex/tile/cuda/units.cuh"

namespace imbrex::tile::cuda {

// How an operand lies in its tile.
enum class Lines : std::uint8_t {
  along_depth,
  across_depth,
  across_paired_depth  // for a B that meets `sums_as_a`
};

// Which of the 16 x 8 sums a thread holds in `at[i]`.
IMBREX_DEVICE unsigned row_of_sum(int i) { return lane_number() / 4 + i / 2 * 8; }
IMBREX_DEVICE unsigned column_of_sum(int i) { return lane_number() % 4 * 2 + i % 2; }

// The two adjacent ones from `at[i]` on.
IMBREX_DEVICE void write_pair(void* to, const Sums& sums, int i) {
  write(static_cast<Words<2>*>(to), Words<2>{{to_bits(sums.at[i]), to_bits(sums.at[i + 1])}});
}

// 16 lanes by one unit's depth, in quarters. A takes the lanes' halves first, and B the depth's.
template <bool IsA, Lines How, class Tile>
IMBREX_DEVICE Words<4> load_quarters(Tile tile, unsigned lane, unsigned depth) {
  const auto lane_half = [](unsigned quarter) { return IsA ? quarter % 2 : quarter / 2; };
  const auto depth_half = [](unsigned quarter) { return IsA ? quarter / 2 : quarter % 2; };
  const unsigned quarter = lane_number() / 8, line = lane_number() % 8;
  if constexpr (How == Lines::along_depth) {
    return load_matrices<false>(
        tile.at(lane + 8 * lane_half(quarter) + line, depth + Tile::chunk_columns * depth_half(quarter)));
  } else if constexpr (sizeof(typename Tile::Element) == 2) {
    return load_matrices<true>(tile.at(depth + 8 * depth_half(quarter) + line, lane + 8 * lane_half(quarter)));
  } else {  // `ldmatrix` cannot transpose floats
    const unsigned step = lane_number() % 4;
    Words<4> quarters;
    IMBREX_UNROLL
    for (unsigned i = 0; i < 4; ++i) {
      const unsigned row = How == Lines::across_depth ? step + 4 * depth_half(i) : 2 * step + depth_half(i);
      quarters.at[i] = to_bits(tile.element(depth + row, lane + 8 * lane_half(i) + lane_number() / 4));
    }
    return quarters;
  }
}

template <class Unit, Lines How, class Tile>
IMBREX_DEVICE auto load_a(Tile tile, unsigned row, unsigned depth) {
  return Unit::prepare(load_quarters<true, How>(tile, row, depth));
}

// For two neighbouring tiles of sums.
template <class Unit, Lines How, class Tile>
IMBREX_DEVICE auto load_b(Tile tile, unsigned column, unsigned depth) {
  const Words<4> both = load_quarters<false, How>(tile, column, depth);
  const auto left = Unit::prepare(Words<2>{{both.at[0], both.at[1]}});
  return Pair<std::decay_t<decltype(left)>>{left, Unit::prepare(Words<2>{{both.at[2], both.at[3]}})};
}

template <class Unit, class A, class B>
IMBREX_DEVICE void multiply_pair(Sums* two, A a, Pair<B> b) {
  Unit::multiply(two[0], a, b.first);
  Unit::multiply(two[1], a, b.second);
}

// One unit's depth of a row of sums. No thread needs another's: for floats, the depth is just taken in another order.
template <class Unit>
IMBREX_DEVICE auto sums_as_a(const Sums* sums) {
  using T = typename Unit::Element;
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
  return Unit::prepare(a);
}

}  // namespace imbrex::tile::cuda
