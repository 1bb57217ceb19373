// Along a row, one element at a time.
#pragma once

#include "imbrex/tile/checked/memory.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::checked {

template <class T = float>
struct Line {
  Memory* memory;
  Index first, step, length;

  Index place(Index column) const {
    if (column >= 0 && column < length) return first + column * step;
    memory->progress().fail("touches column " + std::to_string(column) + " of " + memory->name() +
                            ", whose rows have " + std::to_string(length));
  }

  T operator[](Index column) const { return memory->read<T>(place(column)); }
};

struct InputLine : Line<> {};

struct OutputLine {
  Line<> data;  // may be absent
};

struct Cursor {
  using Floats = float;
  Index column;

  float load(Line<> line) const { return line[column]; }
  static float load(float held) { return held; }
  std::uint32_t load(Counter counter) const {
    return counter.first + static_cast<std::uint32_t>(column) * counter.step;
  }

  void store(Line<> line, float x) const {
    if (!line.memory->is_absent()) line.memory->write(line.place(column), x);
  }
  void store(OutputLine out, float x) const { store(out.data, x); }
  static void store(InputLine line, float /*x*/) {
    line.memory->progress().fail("writes " + line.memory->name() + ", which is an input");
  }
};

struct RowWalk {
  static constexpr bool can_keep = true;
  Index length;

  template <class Visit>
  void each(Visit visit) const {
    for (Index column = 0; column < length; ++column) visit(Cursor{column});
  }

  // Folds by halves, which keeps a long sum's error small.
  template <class Fold, class E>
  static float fold_range(Fold fold, const E& value, Index first, Index count) {
    if (count <= 1) return count == 0 ? Fold::identity : fold(Fold::identity, float{value.at(Cursor{first})});
    const float left = fold_range(fold, value, first, count / 2);
    return fold(left, fold_range(fold, value, first + count / 2, count - count / 2));
  }

  template <class Fold, class... E>
  Totals<float, sizeof...(E)> reduce(Fold fold, const E&... values) const {
    return {{fold_range(fold, values, 0, length)...}};
  }

  template <class Pointer, class E>
  void scan(Pointer to, const E& value) const {
    double total = 0;
    each([&](Cursor cursor) { cursor.store(to, static_cast<float>(total += stored_lanes(value, cursor))); });
  }

  static float gather(Line<> row, std::uint32_t column) { return row[column]; }
};

}  // namespace imbrex::tile::checked
