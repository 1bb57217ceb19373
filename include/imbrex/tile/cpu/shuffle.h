// Operations across lanes.
#pragma once

#include "imbrex/tile/cpu/lanes.h"

namespace imbrex::tile::cpu {

// Lane i of the result is lane Pattern::source(i) of `a` and `b` laid end to end.
template <class Pattern, int... Lane>
Floats shuffle(Floats a, Floats b, std::integer_sequence<int, Lane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a.raw, b.raw, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(a.raw, b.raw, Mask::Raw{Pattern::source(Lane)...});
#endif
}

template <class Pattern>
Floats shuffle(Floats a, Floats b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, width>{});
}

// Interleaves the low or high halves of each group of four lanes: one instruction everywhere.
template <int Half>
struct Zip {
  static constexpr int source(int lane) { return lane / 4 * 4 + 2 * Half + lane % 4 / 2 + lane % 2 * width; }
};

// Interleaves the even or odd blocks of `Block` lanes.
template <int Block, int Odd>
struct ZipBlocks {
  static constexpr int source(int lane) { return (lane & ~Block) + Odd * Block + ((lane & Block) != 0 ? width : 0); }
};

template <int Distance>
struct Swap {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

// Zeros come in from `a`.
template <int Distance>
struct ShiftUp {
  static constexpr int source(int lane) { return lane + width - Distance; }
};

template <int Block>
void transpose_blocks(Floats (&rows)[width]) {
  if constexpr (Block < width) {
#pragma GCC unroll 16
    for (int row = 0; row < width; ++row) {
      if ((row & Block) != 0) continue;
      const Floats a = rows[row], b = rows[row | Block];
      rows[row] = shuffle<ZipBlocks<Block, 0>>(a, b);
      rows[row | Block] = shuffle<ZipBlocks<Block, 1>>(a, b);
    }
    transpose_blocks<2 * Block>(rows);
  }
}

inline void transpose(Floats (&rows)[width]) {
#pragma GCC unroll 4
  for (int first = 0; first < width; first += 4) {
    Floats* r = rows + first;
    const Floats low02 = shuffle<Zip<0>>(r[0], r[2]), high02 = shuffle<Zip<1>>(r[0], r[2]);
    const Floats low13 = shuffle<Zip<0>>(r[1], r[3]), high13 = shuffle<Zip<1>>(r[1], r[3]);
    r[0] = shuffle<Zip<0>>(low02, low13);
    r[1] = shuffle<Zip<1>>(low02, low13);
    r[2] = shuffle<Zip<0>>(high02, high13);
    r[3] = shuffle<Zip<1>>(high02, high13);
  }
  transpose_blocks<4>(rows);
}

template <int Distance = width / 2, class Fold>
float fold_lanes(Fold fold, Floats x) {
  if constexpr (Distance == 0) {
    return x.raw[0];
  } else {
    return fold_lanes<Distance / 2>(fold, fold(x, shuffle<Swap<Distance>>(x, x)));
  }
}

// Lane i of the result is the fold of vector i. The vectors are overwritten.
template <class Fold>
Floats fold_each(Fold fold, Floats (&vectors)[width]) {
  transpose(vectors);
  Floats total = vectors[0];
  unrolled<width - 1>([&](auto i) { total = fold(total, vectors[i + 1]); });
  return total;
}

// Returns the sum of vector i's lanes in lane i.
inline Floats sums_of_four(const Floats (&x)[4]) {
  const auto zipped_sum = [](Floats a, Floats b) { return shuffle<Zip<0>>(a, b) + shuffle<Zip<1>>(a, b); };
  Floats sums = zipped_sum(zipped_sum(x[0], x[2]), zipped_sum(x[1], x[3]));
  if constexpr (width > 8) sums = sums + shuffle<Swap<8 % width>>(sums, sums);
  if constexpr (width > 4) sums = sums + shuffle<Swap<4 % width>>(sums, sums);
  return sums;
}

// Each lane of the result is the lane of `table` that its number chooses, modulo the width.
inline Floats look_up(Floats table, Bits numbers) {
#ifdef __clang__
  Floats chosen = 0.F;
  for (int lane = 0; lane < width; ++lane) chosen.raw[lane] = table.raw[numbers.raw[lane] % width];
  return chosen;
#else
  return __builtin_shuffle(table.raw, numbers.raw);
#endif
}

template <int Distance = 1>
Floats running_sums(Floats x) {
  if constexpr (Distance == width) {
    return x;
  } else {
    return running_sums<2 * Distance>(x + shuffle<ShiftUp<Distance>>(0.F, x));
  }
}

}  // namespace imbrex::tile::cpu
