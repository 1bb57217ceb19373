// Reductions and products of blocks, for any target's Program.
#pragma once

#include <array>
#include <tuple>

#include "imbrex/tile/tile.h"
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

template <int Rows, int Columns, class T, int Stride>
tile::TileMemory memory_of(T (&block)[Rows][Stride]) {
  return {block[0], Rows, Columns, Stride};
}

// Multiplies the blocks that a target has no micro-kernel for.
template <class T>
void multiply_plainly(tile::Matrix<T> c, tile::Matrix<T> a, tile::Matrix<T> b, int rows, int columns, int size_k) {
  for (int i = 0; i < rows; ++i) {
    for (int k = 0; k < size_k; ++k) {
      T* sums = c.at(i, 0);
      const T left = *a.at(i, k), *right = b.at(k, 0);
      IMBREX_INDEPENDENT
      for (int j = 0; j < columns; ++j) sums[j] += left * right[j];
    }
  }
}

// c += a b
template <int M, int N, int K, class Program, class T, int CStride, int AStride, int BStride>
void dot(Program& program, T (&c)[M][CStride], T (&a)[M][AStride], T (&b)[K][BStride]) {
  if constexpr (std::is_same_v<T, f32>) {
    program.multiply(memory_of<M, N>(c), memory_of<M, K>(a), memory_of<K, N>(b));
  } else {
    multiply_plainly<T>({c[0], CStride, 1}, {a[0], AStride, 1}, {b[0], BStride, 1}, M, N, K);
  }
}

inline tile::Matrix<f32> matrix_of(tile::TileMemory block) { return {block.data, block.stride, 1}; }

inline void multiply_plainly(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b) {
  multiply_plainly(matrix_of(c), matrix_of(a), matrix_of(b), c.rows, c.columns, a.columns);
}

inline void transpose_plainly(tile::TileMemory to, tile::TileMemory from) {
  for (int i = 0; i < to.rows; ++i) {
    for (int j = 0; j < to.columns; ++j) *matrix_of(to).at(i, j) = *matrix_of(from).at(j, i);
  }
}

template <int M, int N, class Program, int ToStride, int FromStride>
void transpose(Program& program, f32 (&to)[M][ToStride], f32 (&from)[N][FromStride]) {
  program.transpose(memory_of<M, N>(to), memory_of<N, M>(from));
}

}  // namespace imbrex::triton
