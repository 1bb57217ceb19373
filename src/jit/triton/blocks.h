// Reductions and sorts of a block's lines, for any target's Program.
#pragma once

#include <array>
#include <tuple>

#include "jit/triton/program.h"

namespace imbrex::triton {

// A partial result for each lane, as an array for each of the reduction's values.
template <int Lanes, class T>
struct Partials {
  T values[Lanes];

  T get(int lane) const { return values[lane]; }
  void set(int lane, T x) { values[lane] = x; }

  template <class Combine>
  void add(int lane, Combine combine, T x) {
    values[lane] = combine(values[lane], x);
  }
};

template <int Lanes, class... T>
struct Partials<Lanes, std::tuple<T...>> {
  std::tuple<std::array<T, Lanes>...> arrays;

  std::tuple<T...> get(int lane) const {
    return std::apply([lane](const auto&... array) { return std::tuple<T...>(array[lane]...); }, arrays);
  }

  void set(int lane, std::tuple<T...> x) {
    std::apply([&](auto&... array) { std::tie(array[lane]...) = x; }, arrays);
  }

  template <class Combine>
  void add(int lane, Combine combine, std::tuple<T...> x) {
    set(lane,
        std::apply([&](T... b) { return std::apply([&](T... a) { return combine(a..., b...); }, get(lane)); }, x));
  }
};

template <int Half, class Partials, class Combine>
void fold_halves(Partials& partials, Combine combine) {
  if constexpr (Half > 0) {
    for (int lane = 0; lane < Half; ++lane) partials.add(lane, combine, partials.get(lane + Half));
    fold_halves<Half / 2>(partials, combine);
  }
}

// The order depends on the length alone, so every target and thread count gives the same bits.
template <int Length, class Program, class Combine, class Element>
IMBREX_WHOLE_LOOP auto reduce(Program& program, Combine combine, Element element) {
  constexpr int lanes = Length < 16 ? Length : Length < 256 ? 16 : 64;
  alignas(64) Partials<lanes, decltype(element(0))> partials;
  IMBREX_INDEPENDENT
  for (int lane = 0; lane < lanes; ++lane) partials.set(lane, element(lane));
  for (int first = lanes; first < Length; first += lanes) {
    program.fetch_ahead(lanes);
    IMBREX_INDEPENDENT
    for (int lane = 0; lane < lanes; ++lane) partials.add(lane, combine, element(first + lane));
  }
  fold_halves<lanes / 2>(partials, combine);
  return partials.get(0);
}

// Sorts integers by Stone's form of the bitonic network. Every pass compares the two halves and interleaves them, so it
// is one loop over adjacent elements, which the compiler vectorises. `spare` is overwritten.
template <int Length, class T>
void sort_all(T* line, T* spare) {
  constexpr int half = Length / 2, bits = __builtin_ctz(Length);
  T *from = line, *to = spare;
  for (int stage = 1; stage <= bits; ++stage) {
    for (int pass = 0; pass < bits; ++pass, std::swap(from, to)) {
      // This bit of a position now says whether its run falls. Until there is one, the passes only move elements.
      const int bit = stage + pass - bits, falls = bit >= 0 && stage < bits ? 1 << bit : 0;
      IMBREX_INDEPENDENT
      for (int i = 0; i < half; ++i) {
        const T a = from[i], b = from[half + i];
        const bool swaps = (bit >= 0) & ((a > b) != ((i & falls) != 0));
        to[Index{2} * i] = where(swaps, b, a);
        to[Index{2} * i + 1] = where(swaps, a, b);
      }
    }
  }
  for (int i = 0; from != line && i < Length; ++i) line[i] = from[i];
}

// Puts the `Count` smallest first, in order. If they are few, most other elements cost just one comparison.
template <int Length, int Count, class T>
void sort(T* line, T* spare) {
  if constexpr (Count > 32 || 8 * Count > Length) {
    sort_all<Length>(line, spare);
  } else {
    sort_all<Count>(line, spare);
    for (int j = Count; j < Length; ++j) {
      if (line[j] >= line[Count - 1]) continue;
      int place = Count - 1;
      for (; place > 0 && line[place - 1] > line[j]; --place) line[place] = line[place - 1];
      line[place] = line[j];
    }
  }
}

}  // namespace imbrex::triton
