// Products of blocks, for any target's Program.
#pragma once

#include "imbrex/tile/tile.h"
#include "jit/triton/program.h"

namespace imbrex::triton {

// Says whether a dot adds to its sums, or overwrites them.
constexpr bool adding = true, overwriting = false;

template <int Rows, int Columns, class T, int Stride>
tile::TileMemory memory_of(T (&block)[Rows][Stride]) {
  return {block[0], Rows, Columns, Stride};
}

// Multiplies the blocks that a target has no micro-kernel for.
template <class T>
void multiply_plainly(tile::Matrix<T> c, tile::Matrix<T> a, tile::Matrix<T> b, DotShape shape, bool adds) {
  for (int i = 0; i < shape.rows; ++i) {
    T* sums = c.at(i, 0);
    for (int j = 0; !adds && j < shape.columns; ++j) sums[j] = 0;
    for (int k = 0; k < shape.size_k; ++k) {
      const T left = *a.at(i, k), *right = b.at(k, 0);
      IMBREX_INDEPENDENT
      for (int j = 0; j < shape.columns; ++j) sums[j] += left * right[j];
    }
  }
}

template <int M, int N, int K, class Program, class T, int CStride, int AStride, int BStride>
void dot(Program& program, T (&c)[M][CStride], T (&a)[M][AStride], T (&b)[K][BStride], bool adds) {
  if constexpr (std::is_same_v<T, f32>) {
    program.template multiply<M, N, K>(memory_of<M, N>(c), memory_of<M, K>(a), memory_of<K, N>(b), adds);
  } else {
    multiply_plainly<T>({c[0], CStride, 1}, {a[0], AStride, 1}, {b[0], BStride, 1}, {M, N, K}, adds);
  }
}

inline tile::Matrix<f32> matrix_of(tile::TileMemory block) { return {block.data, block.stride, 1}; }

inline void multiply_plainly(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b, bool adds) {
  multiply_plainly(matrix_of(c), matrix_of(a), matrix_of(b), {c.rows, c.columns, a.columns}, adds);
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
