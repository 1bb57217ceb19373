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
constexpr int most_dot_rows = Index{micro_rows} * micro_vectors / dot_streams;

// Some rows of A meet one column of B from each stream.
template <class T>
struct DotTile {
  Matrix<const float> a;
  const T* b;
  Index stream_stride, size_k;
  const char* ahead;  // The first stream is prefetched here.
  Index ahead_step;   // That moves on by so many bytes for each `line_floats` steps of K.
  Matrix<float> c;    // It has a column for each stream, and is added to.
};

// Adds the products of `count` steps of K. They are whole cache lines of A, or else at most one vector.
template <int Rows, bool Whole, class T>
IMBREX_FLATTEN void add_dots(const DotTile<T>& tile, Index first, Index count) {
  const Index a_stride = tile.a.row_stride, b_stride = tile.stream_stride;
  const float* a = tile.a.data + first;
  const T* b = tile.b + first;
  Floats sums[Rows][dot_streams];
  unrolled<Rows>([&](auto i) { unrolled<dot_streams>([&](auto j) { sums[i][j] = 0.F; }); });
  const int lanes = Whole ? width : static_cast<int>(count);
  const auto step = [&](Index vector) {
    const Cursor<Whole> at{vector * width, lanes};
    Floats rows[Rows];  // NOLINT(misc-const-correctness)
    unrolled<Rows>([&](auto i) { rows[i] = at.load(a + i * a_stride); });
    unrolled<dot_streams>([&](auto j) {
      const Floats column = at.load(b + j * b_stride);
      unrolled<Rows>([&](auto i) { isa::accumulate(sums[i][j].raw, rows[i].raw, column.raw); });
      isa::keep_alive(column.raw);
    });
  };
  if constexpr (Whole) {
    const char* ahead = tile.ahead + first / line_floats * tile.ahead_step;
    for (const float* end = a + count; a != end; a += line_floats, b += line_floats, ahead += tile.ahead_step) {
      unrolled<dot_streams>([&](auto j) { prefetch(ahead, j * b_stride * Index{sizeof(T)}); });
      for (Index vector = 0; vector < line_floats / width; ++vector) step(vector);
      hide(a);
      hide(b);
    }
  } else {
    step(0);
  }
  Floats totals[Rows];
  unrolled<Rows>([&](auto i) { totals[i] = sums_of_four({sums[i][0], sums[i][1], sums[i][2], sums[i][3]}); });
  const Matrix<float> c = tile.c;
  for (Index i = 0; i < Rows; ++i) {
    float results[dot_streams];  // They are all read first, since the streams may have one and the same column.
    for (Index j = 0; j < dot_streams; ++j) results[j] = *c.at(i, j) + totals[i].raw[j];
    for (Index j = 0; j < dot_streams; ++j) *c.at(i, j) = results[j];
  }
}

template <class T>
[[gnu::noinline]] void add_last_dots(DotTile<T> tile, Index rows, Index first) {
  for (; rows > 0; --rows, tile.a = tile.a.from(1, 0), tile.c = tile.c.from(1, 0)) {
    for (Index k = first; k < tile.size_k; k += width) add_dots<1, false>(tile, k, lanes_from(k, tile.size_k));
  }
}

template <int Rows, class T>
[[gnu::noinline]] void dot_tile(const DotTile<T>& tile) {
  constexpr Index block = Index{256} * width;  // It bounds the length of a chain of additions.
  const Index whole = tile.size_k / line_floats * line_floats;
  for (Index first = 0; first < whole; first += block)
    add_dots<Rows, true>(tile, first, std::min(block, whole - first));
  if (whole < tile.size_k) add_last_dots(tile, Rows, whole);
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
  constexpr Index element_bytes = sizeof(T), near_bytes = 1024;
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

// A band is one row of B from each of `Steps` streams, which are `apart` rows from each other. Some vectors of it stay
// in registers while the rows of A pass by.
template <int Steps, int Vectors, bool Whole, class T>
IMBREX_FLATTEN void add_band(const Product& product, Matrix<T> b, Index apart, Index rows, Span columns) {
  const Index a_apart = apart * product.a.column_stride, b_apart = apart * b.row_stride;
  for (Index column = columns.first; column < columns.end(); column += Index{Vectors} * width) {
    const auto at = [&](Index vector) {
      return Cursor<Whole>{column + vector * width, lanes_from(column, columns.end())};
    };
    Floats band[Steps][Vectors];  // NOLINT(misc-const-correctness)
    unrolled<Steps>([&](auto k) {
      unrolled<Vectors>([&](auto j) {
        if (j * width * sizeof(T) % 64 == 0) prefetch(b.data, k * b_apart + b.row_stride + at(j).column);
        band[k][j] = at(j).load(b.data + k * b_apart);
      });
    });
    const float* a = product.a.data;
    float* c = product.c.data;
    for (Index row = 0; row < rows; ++row, a += product.a.row_stride, c += product.c.row_stride) {
      Floats sums[Vectors];  // NOLINT(misc-const-correctness)
      unrolled<Vectors>([&](auto j) { sums[j] = band[0][j] * a[0]; });
      unrolled<Steps - 1>([&](auto k) {
        unrolled<Vectors>([&](auto j) { sums[j] = fma(band[k + 1][j], a[(k + 1) * a_apart], sums[j]); });
      });
      unrolled<Vectors>([&](auto j) { at(j).store(c, at(j).load(c) + sums[j]); });
    }
  }
}

// B's rows are adjacent elements.
template <class T>
[[gnu::noinline]] void multiply_by_bands(const Product& product, Matrix<T> b, Index rows, Index columns) {
  constexpr int vectors = 2, steps = micro_rows * micro_vectors / 3;
  const Index length = product.size_k / steps, whole = columns / (Index{vectors} * width) * (Index{vectors} * width);
  start_from_bias(product, rows, columns);
  const auto add = [&](auto count, Index k) {
    const Product part{product.a.from(0, k), {}, product.c, count};
    add_band<count, vectors, true>(part, b.from(k, 0), length, rows, {0, whole});
    add_band<count, 1, false>(part, b.from(k, 0), length, rows, {whole, columns - whole});
  };
  for (Index k = 0; k < length; ++k) add(std::integral_constant<int, steps>{}, k);
  for (Index k = length * steps; k < product.size_k; ++k) add(std::integral_constant<int, 1>{}, k);
}

// Takes B from `b` and not from the product. One of its axes has adjacent elements.
inline void multiply_in_place(const Product& product, AnyMatrix b, bool by_bands, Index rows, Index columns) {
  with_elements(b, [&](auto matrix) {
    by_bands ? multiply_by_bands(product, matrix, rows, columns) : multiply_by_dots(product, matrix, rows, columns);
  });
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
