// Products of a few rows, as in decoding and low-rank adapters. Each element of B is used so few times
// that packing it would cost more than the arithmetic, so B is read once, where it lies.
#pragma once

#include "imbrex/tile/cpu/gemm/epilogue.h"
#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

// A core reads memory half as fast again in several long streams as in one, since its prefetcher follows each. So a
// tile's columns are not neighbours: each comes from its own part of B, and the next tile goes on from there.
constexpr Index dot_streams = 4;
constexpr int most_dot_rows = micro_rows * micro_vectors / dot_streams;

// Lane j of the result is the sum of vector j's lanes.
inline Floats sum_each(const Floats (&x)[dot_streams]) {
  const auto add_halves = [](Floats a, Floats b) { return shuffle<Zip<0>>(a, b) + shuffle<Zip<1>>(a, b); };
  Floats sums = add_halves(add_halves(x[0], x[2]), add_halves(x[1], x[3]));
  if constexpr (width > 4) sums = sums + shuffle<Swap<4 % width>>(sums, sums);
  if constexpr (width > 8) sums = sums + shuffle<Swap<8 % width>>(sums, sums);
  return sums;
}

// Some rows of A meet one column of B from each stream.
template <class T>
struct DotTile {
  Matrix<const float> a;
  const T* b;
  Index stream_stride, size_k;
  const char* ahead;  // is where the first stream is prefetched
  Index ahead_step;   // in bytes, for each `line_floats` steps of K
  Matrix<float> c;    // has a column for each stream, and is added to
};

template <int Rows, class T>
[[gnu::noinline]] IMBREX_FLATTEN void dot_tile(const DotTile<T>& tile) {
  constexpr Index block = Index{256} * width;  // bounds the length of a chain
  const Index a_stride = tile.a.row_stride, b_stride = tile.stream_stride;
  const char* ahead = tile.ahead;
  for (Index first = 0; first < tile.size_k; first += block) {
    Floats sums[Rows][dot_streams];
    unrolled<Rows>([&](auto i) { unrolled<dot_streams>([&](auto j) { sums[i][j] = 0.F; }); });
    const float* a = tile.a.data + first;
    const T* b = tile.b + first;
    const auto step = [&](auto at) {
      Floats rows[Rows];  // NOLINT(misc-const-correctness)
      unrolled<Rows>([&](auto i) { rows[i] = at.load(a + i * a_stride); });
      unrolled<dot_streams>([&](auto j) {
        const Floats column = at.load(b + j * b_stride);
        unrolled<Rows>([&](auto i) { isa::accumulate(sums[i][j].raw, rows[i].raw, column.raw); });
        isa::keep_alive(column.raw);
      });
    };
    Index left = std::min(block, tile.size_k - first);
    for (; left >= line_floats; left -= line_floats, a += line_floats, b += line_floats, ahead += tile.ahead_step) {
      unrolled<dot_streams>([&](auto j) { prefetch(ahead, j * b_stride * Index{sizeof(T)}); });
      unrolled<line_floats / width>([&](auto v) { step(Cursor<true>{v * width, width}); });
      hide(a);
      hide(b);
    }
    for (Index k = 0; k < left; k += width) step(Cursor<false>{k, lanes_from(k, left)});
    unrolled<Rows>([&](auto i) {
      const Floats totals = sum_each(sums[i]);
      // Columns that are one and the same get the sum once.
      for (Index j = 0; j < (tile.c.column_stride != 0 ? dot_streams : 1); ++j) *tile.c.at(i, j) += totals.raw[j];
    });
  }
}

template <class T, int... Number>
constexpr auto dot_tile_table(std::integer_sequence<int, Number...> /*numbers*/) {
  return std::array{&dot_tile<Number + 1, T>...};
}

// Sets C to the bias, or to zeros if there is none.
inline void start_from_bias(const Product& product, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    for_each_cursor(0, columns, [&](auto at) {
      at.store(product.c.at(row, 0), product.bias_or_c.data != nullptr ? at.load(product.bias_or_c.at(row, 0)) : 0.F);
    });
  }
}

// A's rows and B's columns are adjacent elements. An element's bits do not depend on the tile that it is in.
template <class T>
void multiply_by_dots(const Product& product, Matrix<T> b, Index rows, Index columns) {
  static constexpr auto kernels = dot_tile_table<T>(std::make_integer_sequence<int, most_dot_rows>{});
  constexpr Index element_bytes = sizeof(T), near_bytes = 512;
  const Index passes = ceil_div(rows, most_dot_rows), ahead_step = line_floats * element_bytes / passes;
  start_from_bias(product, rows, columns);
  const auto each_pass = [&](Index column, Index apart) {
    for (Index pass = 0, row = 0; pass < passes; ++pass) {
      const Index count = ceil_div(rows - row, passes - pass);
      // Several passes over a tile share out the fetching of the next one, so that memory never waits for them.
      const Index ahead = passes == 1 ? near_bytes : (b.column_stride + product.size_k * pass / passes) * element_bytes;
      kernels[count - 1]({product.a.from(row, 0),
                          b.at(0, column),
                          apart * b.column_stride,
                          product.size_k,
                          reinterpret_cast<const char*>(b.at(0, column)) + ahead,
                          ahead_step,
                          {product.c.at(row, column), product.c.row_stride, apart}});
      row += count;
    }
  };
  const Index length = columns / dot_streams;
  for (Index column = 0; column < length; ++column) each_pass(column, length);
  for (Index column = length * dot_streams; column < columns; ++column) each_pass(column, 0);
}

// B's rows are adjacent elements. A band of them is few enough streams for the hardware to prefetch.
inline void multiply_by_bands(const Product& product, AnyMatrix b, Index rows, Index columns) {
  constexpr Index band = 24, most_staged = 4 * panel_columns;
  const Index in_place = b.is_float() ? columns / width * width : 0;
  alignas(64) float staged[band * most_staged];
  Prefetcher prefetcher;
  for (Index k = 0; k < product.size_k; k += band) {
    Product part{product.a.from(0, k), b.from(k, 0).as<const float>(), product.c, std::min(band, product.size_k - k),
                 k == 0 ? product.bias_or_c : product.c};
    multiply(part, rows, in_place, prefetcher);
    for (Index first = in_place; first < columns; first += most_staged) {
      const Index count = std::min(most_staged, columns - first);
      stage(b.from(k, first), part.size_k, count, staged, most_staged);
      multiply({part.a, {staged, most_staged, 1}, part.c.from(0, first), part.size_k, part.bias_or_c.from(0, first)},
               rows, count, prefetcher);
    }
  }
}

// Takes B from `b` and not from the product. One of its axes has adjacent elements.
inline void multiply_in_place(const Product& product, AnyMatrix b, bool by_bands, Index rows, Index columns) {
  if (by_bands) return multiply_by_bands(product, b, rows, columns);
  with_elements(b, [&](auto matrix) { multiply_by_dots(product, matrix, rows, columns); });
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
  const Index columns = std::min<Index>(widest, by_bands ? 1024 : 256), parts = ceil_div(shape.columns(), columns);
  for_each_task(context, shape.batch() * parts, workers, [&](Index task, int /*worker*/) {
    const Index entry = task / parts, first = task % parts * columns,
                count = std::min(columns, shape.columns() - first);
    const Product product{work.a.matrix<const float>(shape, entry),
                          {},
                          work.result.operands[0].matrix<float>(shape, entry).from(0, first),
                          work.size_k,
                          work.bias_or_c.matrix<const float>(shape, entry).from(0, first)};
    multiply_in_place(product, work.b.any_matrix(shape, entry).from(0, first), by_bands, shape.rows(), count);
    epilogue(entry, {0, shape.rows()}, {first, count});
  });
}

}  // namespace imbrex::tile::cpu
