// A block's way along one row. A thread has the same columns in every pass, and finds them again in L1.
#pragma once

#include "imbrex/tile/cuda/memory.cuh"
#include "imbrex/tile/row.h"

namespace imbrex::tile::cuda {

constexpr int most_row_threads = 512;
constexpr int exchange_bytes = 256;  // at the start of shared memory, for the warps' totals

// Adjacent elements.
struct Line {
  void* data;
  Format format;

  IMBREX_DEVICE float operator[](Index column) const { return read_element(data, format, column); }
};

struct OutputLine {
  Line data;  // or null
};

struct IndexLine {
  const Index* data;

  IMBREX_DEVICE Index operator[](Index column) const { return read(data + column); }
};

// One element in any format, or a chunk of 4 floats, or one of 8 halves. `float*` is a row of column sums.
template <int Width>
struct RowCursor {
  using Floats = Lanes<float, Width>;
  Index column;

  IMBREX_DEVICE auto load(Counter counter) const { return count_from<Width>(counter, column); }

  IMBREX_DEVICE Floats load(const float* sums) const {
    if constexpr (Width == 1) {
      return read(sums + column);
    } else {
      return read_floats<Width>(sums + column);
    }
  }

  IMBREX_DEVICE void store(float* sums, Floats x) const {
    if constexpr (Width == 1) {
      write(sums + column, x.at[0]);
    } else {
      write_floats(sums + column, x);
    }
  }

  IMBREX_DEVICE Floats load(Line line) const {
    if constexpr (Width == 1) {
      return line[column];
    } else if constexpr (Width == 4) {
      return load(static_cast<const float*>(line.data));
    } else {
      return read_halves(static_cast<const std::uint16_t*>(line.data) + column, line.format);
    }
  }

  IMBREX_DEVICE void store(Line line, Floats x) const {
    if constexpr (Width == 1) {
      write_element(line.data, line.format, column, x.at[0]);
    } else if constexpr (Width == 4) {
      store(static_cast<float*>(line.data), x);
    } else {
      write_halves(static_cast<std::uint16_t*>(line.data) + column, line.format, x);
    }
  }

  IMBREX_DEVICE void store(OutputLine out, Floats x) const {
    if (out.data.data != nullptr) store(out.data, x);
  }
};

// Over each group of `Width` neighbouring lanes, all of which get the result.
template <int Width, class Fold>
IMBREX_DEVICE float fold_lanes(Fold fold, float x) {
  IMBREX_UNROLL
  for (int distance = Width / 2; distance > 0; distance /= 2) x = fold(x, shuffle_xor(x, distance));
  return x;
}

template <int Width>
struct RowWalk {
  static constexpr bool can_keep = false;
  Index length;

  template <class Visit>
  IMBREX_DEVICE void each(Visit visit) const {
    IMBREX_NO_UNROLL
    for (Index column = Index{thread_number()} * Width; column < length; column += Index{block_threads()} * Width)
      visit(RowCursor<Width>{column});
  }

  template <class Fold, class... E>
  IMBREX_DEVICE Totals<float, sizeof...(E)> reduce(Fold fold, const E&... values) const {
    constexpr int count = sizeof...(E);
    Lanes<float, count> totals = Fold::identity;
    each([&](RowCursor<Width> cursor) {
      const Lanes<float, Width> next[] = {values.at(cursor)...};
      IMBREX_UNROLL
      for (int lane = 0; lane < Width; ++lane)
        totals = fold(totals, make_lanes<count>([&](int i) { return next[i].at[lane]; }));
    });
    Totals<float, count> result{};
    IMBREX_UNROLL
    for (int i = 0; i < count; ++i) result.values[i] = fold_lanes<warp_width>(fold, totals.at[i]);
    if (block_threads() > warp_width) fold_warps(fold, result);
    return result;
  }

  template <class Fold, int Count>
  IMBREX_DEVICE static void fold_warps(Fold fold, Totals<float, Count>& totals) {
    constexpr int most_warps = most_row_threads / warp_width;
    static_assert(sizeof(float) * Count * most_warps <= exchange_bytes);
    auto* exchange = reinterpret_cast<float(*)[most_warps]>(shared_memory());
    IMBREX_UNROLL
    for (int i = 0; i < Count; ++i) {
      if (lane_number() == 0) write(&exchange[i][warp_number()], totals.values[i]);
    }
    sync_block();
    const unsigned warp = lane_number() % most_warps;
    IMBREX_UNROLL
    for (int i = 0; i < Count; ++i) {
      const float total = warp < block_threads() / warp_width ? read(&exchange[i][warp]) : Fold::identity;
      totals.values[i] = fold_lanes<most_warps>(fold, total);
    }
    sync_block();
  }
};

}  // namespace imbrex::tile::cuda
