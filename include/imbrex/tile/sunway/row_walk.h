// A compute core's way along one row.
#pragma once

#include "imbrex/tile/reductions.h"
#include "imbrex/tile/sunway/map.h"
#include "imbrex/tile/sunway/window.h"

namespace imbrex::tile::sunway {

// A line lies in LDM, or in main memory if it has a window.
struct Line {
  float* data;
  Window* window;

  float* at(Index column, bool writes) const {
    return window == nullptr ? data + column : window->enter(data, column, writes);
  }
  float operator[](Index column) const { return read(at(column, false)); }
};

struct OutputLine {
  Line data;  // or null
};

// Indices stay in main memory.
struct IndexLine {
  const Index* data;

  Index operator[](Index column) const {
    Index index = 0;
    CRTS_dma_get(&index, const_cast<Index*>(data + column), sizeof index);
    return index;
  }
};

struct RowCursor : TileCursor {
  using TileCursor::load;

  Floats load(Line line) const { return load_anywhere(line.at(column, false)); }
  void store(Line line, Floats x) const { store_first(line.at(column, true), x, count); }

  void store(OutputLine out, Floats x) const {
    if (out.data.data != nullptr) store(out.data, x);
  }

  Floats inside_or(Floats x, float outside) const {
    return count == width ? x : where(make_mask([&](Index lane) { return lane < count; }), x, outside);
  }
};

struct RowWalk {
  static constexpr bool can_keep = false;  // a core has some 200 cycles for each vector that memory brings it
  Index length;

  template <class Visit>
  void each(Visit visit) const {
    for_each_cursor(0, length, [&](TileCursor cursor) { visit(RowCursor{cursor}); });
  }

  template <class Pointer, class E>
  void scan(Pointer to, const E& value) const {
    float carried = 0;
    each([&](RowCursor cursor) {
      float sums[width];
      note_arithmetic(width);
      for_lanes(stored_lanes(value, cursor), width, [&](Index lane, float x) { sums[lane] = carried += x; });
      cursor.store(to, make_floats([&](Index lane) { return sums[lane]; }));
    });
  }

  Floats gather(Line row, const Bits& columns) const {
    return make_floats([&](Index lane) { return columns.at[lane] < length ? row[columns.at[lane]] : 0.F; });
  }

  // Folds in two levels, which keeps a long sum's error small.
  template <class Fold, class... E>
  Totals<float, sizeof...(E)> reduce(Fold fold, const E&... values) const {
    constexpr Index block = 64 * width;
    Floats totals[sizeof...(E)];
    for (Floats& total : totals) total = Fold::identity;
    for (Index first = 0; first < length; first += block) {
      Floats parts[sizeof...(E)];
      for (Floats& part : parts) part = Fold::identity;
      for (Index column = first; column < std::min(length, first + block); column += width) {
        const RowCursor cursor{{column, std::min(width, length - column)}};
        Floats* part = parts;
        ((*part = fold(*part, cursor.inside_or(values.at(cursor), Fold::identity)), ++part), ...);
      }
      for (std::size_t i = 0; i < sizeof...(E); ++i) totals[i] = fold(totals[i], parts[i]);
    }
    Totals<float, sizeof...(E)> result{};
    for (std::size_t i = 0; i < sizeof...(E); ++i) result.values[i] = fold_lanes(fold, totals[i]);
    return result;
  }

  template <class Fold>
  static float fold_lanes(Fold fold, Floats x) {
    float total = Fold::identity;
    note_arithmetic(width);
    for_lanes(x, width, [&](Index /*lane*/, float value) { total = fold(total, value); });
    return total;
  }
};

}  // namespace imbrex::tile::sunway
