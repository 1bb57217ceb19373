// Products of a few rows, as in decoding and low-rank adapters. Each element of B is used so few times
// that packing it would cost more than the arithmetic, so B is read once, where it lies.
#pragma once

#include "imbrex/tile/cpu/gemm/epilogue.h"
#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

// A's rows and B's columns are adjacent elements.
template <int Rows, int Columns, class T>
IMBREX_FLATTEN void dot_tile(const Product& product, Matrix<T> all_b, Index row, Index column) {
  constexpr Index block = Index{64} * width;  // bounds the length of a chain
  const Matrix<const float> a = product.a.from(row, 0);
  const Matrix<const T> b = all_b.from(0, column).transposed();
  Floats totals[Rows][Columns], sums[Rows][Columns];
  const auto each = [](auto visit) {
    unrolled<Rows>([&](auto i) { unrolled<Columns>([&](auto j) { visit(i, j); }); });
  };
  each([&](auto i, auto j) { totals[i][j] = 0.F; });
  for (Index k = 0; k < product.size_k; k += block) {
    each([&](auto i, auto j) { sums[i][j] = 0.F; });
    for_each_cursor(k, std::min(k + block, product.size_k), [&](auto at) {
      unrolled<Columns>([&](auto j) { prefetch(b.data, (j + Columns) * b.row_stride + at.column); });
      each([&](auto i, auto j) {
        sums[i][j] = fma(at.load(a.data + i * a.row_stride), at.load(b.data + j * b.row_stride), sums[i][j]);
      });
    });
    each([&](auto i, auto j) { totals[i][j] = totals[i][j] + sums[i][j]; });
  }
  each([&](auto i, auto j) {
    const float bias_or_c = product.bias_or_c.data != nullptr ? *product.bias_or_c.at(row + i, column + j) : 0.F;
    *product.c.at(row + i, column + j) = fold_lanes(SumFold{}, totals[i][j]) + bias_or_c;
  });
}

template <class T>
void multiply_by_dots(const Product& product, Matrix<T> b, Index rows, Index columns) {
  const auto each_row = [&](auto count, Index column) {
    Index row = 0;
    for (; row + 2 <= rows; row += 2) dot_tile<2, count>(product, b, row, column);
    if (row < rows) dot_tile<1, count>(product, b, row, column);
  };
  Index column = 0;
  for (; column + 4 <= columns; column += 4) each_row(std::integral_constant<int, 4>{}, column);
  for (; column < columns; ++column) each_row(std::integral_constant<int, 1>{}, column);
}

// B's rows are adjacent elements. A band of them is few enough streams for the hardware to prefetch.
inline void multiply_by_bands(const Product& product, Index rows, Index columns) {
  constexpr Index band = 24;
  const Index whole = columns / width * width;
  alignas(64) float edge[band * width];
  Prefetcher prefetcher;
  for (Index k = 0; k < product.size_k; k += band) {
    const Product part{product.a.from(0, k), product.b.from(k, 0), product.c, std::min(band, product.size_k - k),
                       k == 0 ? product.bias_or_c : product.c};
    multiply(part, rows, whole, prefetcher);
    if (whole == columns) continue;
    stage(part.b.from(0, whole), part.size_k, columns - whole, edge, width);
    multiply({part.a, {edge, width, 1}, part.c.from(0, whole), part.size_k, part.bias_or_c.from(0, whole)}, rows,
             columns - whole, prefetcher);
  }
}

// It changes the order of the sums, so it depends on shapes and strides alone.
inline bool is_skinny(const GemmWork& work) {
  const Shape& shape = work.result.shape;
  if (work.bias_gradient != nullptr || work.size_k == 0) return false;
  // Only the columns are shared out, so a long K needs the general schedule, which can split that.
  if (work.a.format != Format::float32) return false;
  if (work.b.column_stride() == 1)
    return work.b.format == Format::float32 && shape.rows() <= 16 &&
           work.size_k <= std::min<Index>(8192, 16 * shape.columns());
  return shape.rows() <= 8 && work.b.row_stride() == 1 && work.a.column_stride() == 1 && work.size_k >= 2 * line_floats;
}

inline void skinny_gemm(const Context& context, const Epilogue& epilogue, const GemmWork& work) {
  const Shape& shape = work.result.shape;
  const bool by_bands = work.b.column_stride() == 1;
  const int workers = workers_for(context, context.threads.count, shape.batch() * shape.columns() * work.size_k / 2);
  const Index widest = round_up(ceil_div(shape.columns(), ceil_div(workers, shape.batch())), line_floats);
  const Index columns = std::min<Index>(widest, by_bands ? 1024 : 64), parts = ceil_div(shape.columns(), columns);
  for_each_task(context, shape.batch() * parts, workers, [&](Index task, int /*worker*/) {
    const Index entry = task / parts, first = task % parts * columns,
                count = std::min(columns, shape.columns() - first);
    const AnyMatrix b = work.b.any_matrix(shape, entry).from(0, first);
    const Product product{work.a.matrix<const float>(shape, entry),
                          by_bands ? b.as<const float>() : Matrix<const float>{},
                          work.result.operands[0].matrix<float>(shape, entry).from(0, first), work.size_k,
                          work.bias_or_c.matrix<const float>(shape, entry).from(0, first)};
    by_bands ? multiply_by_bands(product, shape.rows(), count)
             : with_elements(b, [&](auto matrix) { multiply_by_dots(product, matrix, shape.rows(), count); });
    epilogue(entry, {0, shape.rows()}, {first, count});
  });
}

}  // namespace imbrex::tile::cpu
