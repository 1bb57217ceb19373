// A block's way along one row. A thread has the same columns in every pass, and finds them again in L1.
#pragma once

#include "imbrex/tile/cuda/memory.cuh"
#include "imbrex/tile/reductions.h"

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

// The sum of the lanes before this one, and that of the whole warp.
IMBREX_DEVICE Pair<float> scan_lanes(float x) {
  Pair<float> sums{0.F, x};
  IMBREX_UNROLL
  for (int distance = 1; distance < warp_width; distance *= 2) {
    const float other = shuffle_xor(sums.second, distance);
    sums = {(lane_number() & distance) != 0 ? other + sums.first : sums.first, sums.second + other};
  }
  return sums;
}

// A whole block shares the row, or one warp has it alone.
template <int Width, bool OneWarp = false>
struct RowWalk {
  static constexpr bool can_keep = false;
  Index length;

  IMBREX_DEVICE static Index first() { return Index{OneWarp ? lane_number() : thread_number()} * Width; }
  IMBREX_DEVICE static Index step() { return Index{OneWarp ? warp_width : block_threads()} * Width; }
  IMBREX_DEVICE static bool spans_warps() { return !OneWarp && block_threads() > warp_width; }

  template <class Visit>
  IMBREX_DEVICE void each(Visit visit) const {
    IMBREX_NO_UNROLL
    for (Index column = first(); column < length; column += step()) visit(RowCursor<Width>{column});
  }

  template <class Pointer, class E>
  IMBREX_DEVICE void scan(Pointer to, const E& value) const {
    float carried = 0;
    IMBREX_NO_UNROLL
    for (Index start = 0; start < length; start += step()) {
      const RowCursor<Width> cursor{start + first()};
      Lanes<float, Width> x = cursor.column < length ? stored_lanes(value, cursor) : 0.F;
      IMBREX_UNROLL
      for (int lane = 1; lane < Width; ++lane) x.at[lane] += x.at[lane - 1];
      Pair<float> sums = scan_lanes(x.at[Width - 1]);
      if (spans_warps()) sums = scan_warps(sums);
      if (cursor.column < length) cursor.store(to, x + (carried + sums.first));
      carried += sums.second;
    }
  }

  IMBREX_DEVICE static Pair<float> scan_warps(Pair<float> own) {
    auto* exchange = reinterpret_cast<float*>(shared_memory());
    if (lane_number() == 0) write(exchange + warp_number(), own.second);
    sync_block();
    float total = 0;
    for (unsigned warp = 0; warp < block_threads() / warp_width; ++warp) {
      if (warp == warp_number()) own.first += total;
      total += read(exchange + warp);
    }
    sync_block();
    return {own.first, total};
  }

  template <class Pointer, int Count>
  IMBREX_DEVICE Lanes<float, Count> gather(Pointer row, Lanes<std::uint32_t, Count> columns) const {
    return make_lanes<Count>([&](int i) { return columns.at[i] < length ? row[columns.at[i]] : 0.F; });
  }

  template <class Fold, class... E>
  IMBREX_DEVICE Totals<float, sizeof...(E)> reduce(Fold fold, const E&... values) const {
    return reduce_along(*this, fold, values...);
  }

  template <class Walk, class Fold, class... E>
  IMBREX_DEVICE static Totals<float, sizeof...(E)> reduce_along(const Walk& walk, Fold fold, const E&... values) {
    constexpr int count = sizeof...(E);
    Lanes<float, count> totals = Fold::identity;
    walk.each([&](auto cursor) {
      const typename decltype(cursor)::Floats next[] = {values.at(cursor)...};
      IMBREX_UNROLL
      for (std::size_t lane = 0; lane < sizeof next[0] / sizeof(float); ++lane)
        totals = fold(totals, make_lanes<count>([&](int i) { return next[i].at[lane]; }));
    });
    Totals<float, count> result{};
    IMBREX_UNROLL
    for (int i = 0; i < count; ++i) result.values[i] = fold_lanes<warp_width>(fold, totals.at[i]);
    if (spans_warps()) fold_warps(fold, result);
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
