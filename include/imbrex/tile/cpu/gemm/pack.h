// Copies blocks of a product's operands into the order in which the micro-kernel reads them.
#pragma once

#include <numeric>

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu {

// Panels of `Lanes` rows of A or columns of B. In a panel, each step of K is adjacent elements.
template <Index Lanes>
struct Panels {
  float* data;
  Index size_k;

  // The extra line takes what packing writes past the end, and spreads the panels over the cache's sets.
  Index stride() const { return round_up(Lanes * size_k, 2 * line_floats) + line_floats; }
  Index floats(Index lanes) const { return ceil_div(lanes, Lanes) * stride(); }
  float* panel(Index first_lane) const { return data + first_lane / Lanes * stride(); }

  // Each lane's sum along K.
  IMBREX_FLATTEN void sum(Index lanes, float* sums, bool accumulate) const {
    constexpr Index period = std::lcm(Lanes, Index{width}), chains = period / width;
    for (Index first = 0; first < lanes; first += Lanes) {
      const float* values = panel(first);
      Floats totals[chains];
      unrolled<chains>([&](auto i) { totals[i] = 0.F; });
      Index at = 0;
      for (; at + period <= Lanes * size_k; at += period) {
        unrolled<chains>([&](auto i) { totals[i] = totals[i] + load(values + at + i * width); });
      }
      float parts[period];
      unrolled<chains>([&](auto i) { store(parts + i * width, totals[i]); });
      for (Index i = 0; at + i < Lanes * size_k; ++i) parts[i] += values[at + i];
      for (Index lane = 0; lane < std::min(Lanes, lanes - first); ++lane) {
        float total = 0;
        for (Index i = lane; i < period; i += Lanes) total += parts[i];
        sums[first + lane] = accumulate ? sums[first + lane] + total : total;
      }
    }
  }
};

using PanelsOfA = Panels<micro_rows>;
using PanelsOfB = Panels<panel_columns>;

template <class T>
IMBREX_FLATTEN void pack(Matrix<T> b, Index columns, PanelsOfB packed) {
  Index column = 0;
  if (b.column_stride == 1) {
    column = columns / panel_columns * panel_columns;
    const Index stride = packed.stride();
    for (Index k = 0; k < packed.size_k; ++k) {
      float* to = packed.data + k * panel_columns;
      for (const T* from = b.at(k, 0); from < b.at(k, column); from += panel_columns, to += stride) {
        for (Index line = 0; line < panel_columns; line += line_floats) prefetch(from, 4 * b.row_stride + line);
        unrolled<micro_vectors>([&](auto j) { store(to + j * width, load(from + j * width)); });
      }
    }
  }
  for (; column < columns; column += panel_columns) {
    stage<T>(b.from(0, column), packed.size_k, std::min(panel_columns, columns - column), packed.panel(column),
             panel_columns);
  }
}

inline void pack(AnyMatrix b, Index columns, PanelsOfB packed) {
  with_elements(b, [&](auto matrix) { pack(matrix, columns, packed); });
}

// `a` itself if it holds floats. Otherwise a copy in `buffer`, which lies the same way round.
inline Matrix<const float> as_floats(AnyMatrix a, Index rows, Index columns, float* buffer) {
  if (a.is_float()) return a.as<const float>();
  if (a.row_stride == 1 && a.column_stride != 1) return as_floats(a.transposed(), columns, rows, buffer).transposed();
  const Index stride = round_up(columns, line_floats);
  stage(a, rows, columns, buffer, stride);
  return {buffer, stride, 1};
}

IMBREX_FLATTEN inline void pack(Matrix<const float> a, Index rows, PanelsOfA packed) {
  constexpr Index copied = round_up(micro_rows, 4);  // whole vectors, whose excess the next step overwrites
  const Index whole = a.row_stride == 1 ? rows / micro_rows : 0, stride = packed.stride();
  for (Index k = 0; k < packed.size_k && whole > 0; ++k) {
    const float* from = a.at(0, k);
    float* to = packed.data + k * micro_rows;
    for (Index line = 0; line < rows; line += line_floats) prefetch(from, 8 * a.column_stride + line);
    for (Index panel = 1; panel < whole; ++panel, from += micro_rows, to += stride)
      std::memcpy(to, from, copied * sizeof(float));
    std::memcpy(to, from, micro_rows * sizeof(float));  // there may be nothing more to read
  }
  for (Index first = whole * micro_rows; first < rows; first += micro_rows) {
    float* to = packed.panel(first);
    for (Index k = 0; k < packed.size_k; ++k) {
      for (Index i = 0; i < micro_rows; ++i) to[k * micro_rows + i] = first + i < rows ? *a.at(first + i, k) : 0.F;
    }
  }
}

}  // namespace imbrex::tile::cpu
