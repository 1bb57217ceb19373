// Products of matrices in LDM.
#pragma once

#include <algorithm>

#include "imbrex/tile/sunway/lanes.h"

namespace imbrex::tile::sunway {

// A has any strides. B and C have aligned rows, and room for whole register tiles, whose excess is never used.
struct Product {
  Matrix<const float> a, b;
  Matrix<float> c;
  Index rows, columns, size_k;
  bool adds;  // to what C holds
};

inline void multiply_register_tile(const Product& product, Index row, Index column) {
  const Matrix<float> c = product.c.from(row, column);
  const float* a[micro_rows];
  Floats sums[micro_rows][micro_vectors];
  for (Index i = 0; i < micro_rows; ++i) {
    a[i] = product.a.at(std::min(row + i, product.rows - 1), 0);
    for (Index j = 0; j < micro_vectors; ++j) sums[i][j] = product.adds ? load(c.at(i, j * width)) : Floats(0.F);
  }
  for (Index k = 0; k < product.size_k; ++k) {
    Floats b[micro_vectors];
    for (Index j = 0; j < micro_vectors; ++j) b[j] = load(product.b.at(k, column) + j * width);
    for (Index i = 0; i < micro_rows; ++i) {
      const Floats element = read(a[i] + k * product.a.column_stride);
      for (Index j = 0; j < micro_vectors; ++j) sums[i][j] = fma(element, b[j], sums[i][j]);
    }
  }
  for (Index i = 0; i < micro_rows; ++i) {
    for (Index j = 0; j < micro_vectors; ++j) store(c.at(i, j * width), sums[i][j]);
  }
}

inline void multiply(const Product& product) {
  for (Index row = 0; row < product.rows; row += micro_rows) {
    for (Index column = 0; column < product.columns; column += micro_columns)
      multiply_register_tile(product, row, column);
  }
}

}  // namespace imbrex::tile::sunway
