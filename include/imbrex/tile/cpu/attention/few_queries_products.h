// Computes attention's two matmuls for a few rows of queries, reading the keys and the values where they lie.
//
// A core reads several distant places in memory faster than one, because its prefetcher follows each of them. So the
// keys are cut into four streams, and each step takes one key from every stream. Scores lie in the order of the steps:
// ten keys have the order 0 2 4 6, 1 3 5 7, 8 9. A row's sums do not depend on the rows beside it.
#pragma once

#include "imbrex/tile/cpu/attention/token_rows.h"

namespace imbrex::tile::cpu {

constexpr Index key_streams = 4;
constexpr Index block_steps = 4;  // A block stays in L1 while all the register tiles pass over it.

// Both register tiles have four accumulators for each row of queries.
constexpr Index most_tile_rows = micro_rows * micro_vectors / 4;

// Calls visit(place among the scores, key) for each of `count` keys.
template <class Visit>
void for_each_key_in_step_order(Index count, Visit visit) {
  const Index steps = count / key_streams;
  for (Index step = 0; step < steps; ++step)
    unrolled<key_streams>([&](auto stream) { visit(step * key_streams + stream, stream * steps + step); });
  for (Index key = steps * key_streams; key < count; ++key) visit(key, key);
}

// Holds some steps' keys or values. Their rows have `size` adjacent elements, which fill whole vectors.
template <class T>
struct StreamBlock {
  const T* first[key_streams];
  Index steps, row_stride, size;
  Index ahead;  // The next block lies this many elements further on, and is prefetched as this one is read.

  static constexpr Index line = line_floats * sizeof(float) / sizeof(T);
};

// Calls use(place among the scores, StreamBlock) along `count` rows. The last step is filled up with the row `zeros`.
// Whatever is read after these rows starts at `next`.
template <class T, class Use>
void for_each_stream_block(Matrix<const T> rows, Index count, Index size, const void* next, const void* zeros,
                           Use use) {
  const Index steps = count / key_streams;
  const auto bytes_to_next = reinterpret_cast<std::intptr_t>(next) - reinterpret_cast<std::intptr_t>(rows.data);
  for (Index step = 0; step * key_streams < count;) {
    StreamBlock<T> block{{}, std::clamp<Index>(steps - step, 1, block_steps), rows.row_stride, size, 0};
    for (Index stream = 0; stream < key_streams; ++stream) {
      const Index row = step < steps ? stream * steps + step : steps * key_streams + stream;
      block.first[stream] = row < count ? rows.data + row * rows.row_stride : static_cast<const T*>(zeros);
    }
    block.ahead = step + block.steps < steps ? block.steps * rows.row_stride
                                             : bytes_to_next / Index{sizeof(T)} - step * rows.row_stride;
    use(step * key_streams, block);
    step += block.steps;
  }
}

// Writes the dot products of `Rows` queries with the keys.
template <Index Rows, class T>
[[gnu::noinline]] IMBREX_FLATTEN void score_keys(const Matrix<float>& queries, const StreamBlock<T>& keys,
                                                 float* scores, Index scores_stride) {
  const Index size = keys.size, ahead = keys.ahead;
  for (Index step = 0; step < keys.steps; ++step) {
    const T* key[key_streams];
    Floats sums[Rows][key_streams];
    unrolled<key_streams>([&](auto i) {
      key[i] = keys.first[i] + step * keys.row_stride;
      unrolled<Rows>([&](auto row) { sums[row][i] = 0.F; });
    });
    for (Index feature = 0; feature < size; feature += keys.line)
      unrolled<key_streams>([&](auto i) { prefetch(key[i], feature + ahead); });
    for (Index feature = 0; feature < size; feature += width) {
      Floats query[Rows];
      unrolled<Rows>([&](auto row) { query[row] = load(queries.data + row * queries.row_stride + feature); });
      unrolled<key_streams>([&](auto i) {
        const Floats x = load(key[i] + feature);
        unrolled<Rows>([&](auto row) { isa::accumulate(sums[row][i].raw, query[row].raw, x.raw); });
      });
    }
    unrolled<Rows>([&](auto row) {
      const Floats four = sums_of_four(sums[row]);
      std::memcpy(scores + row * scores_stride + step * key_streams, &four, key_streams * sizeof(float));
    });
  }
}

// Adds the weighted values to `Vectors` vectors of each of `Rows` rows, from `column` on.
template <Index Rows, Index Vectors, class T>
IMBREX_DISSOLVE void add_weighted_columns(const float* weights, Index weights_stride, const StreamBlock<T>& values,
                                          Index column, Matrix<float> mixed) {
  Floats sums[Rows][Vectors];
  const auto for_each_sum = [&](auto visit) {
    unrolled<Rows>([&](auto row) {
      unrolled<Vectors>([&](auto i) { visit(sums[row][i], mixed.data + row * mixed.row_stride + column + i * width); });
    });
  };
  for_each_sum([](Floats& sum, const float* place) { sum = load(place); });
  // Contiguous rows are prefetched in the order of their addresses, which keeps the core's own prefetcher going.
  const bool is_contiguous = values.row_stride == values.size;
  const Index pace = is_contiguous ? Vectors * width : values.row_stride;
  Index ahead = values.ahead + (is_contiguous ? column * values.steps : column);
  for (Index step = 0; step < values.steps; ++step, weights += key_streams, ahead += pace) {
    unrolled<key_streams>([&](auto stream) {
      const T* value = values.first[stream] + step * values.row_stride + column;
      unrolled<ceil_div(Vectors * width, StreamBlock<T>::line)>(
          [&](auto i) { prefetch(values.first[stream], ahead + i * values.line); });
      Floats weight[Rows];  // NOLINT(misc-const-correctness)
      unrolled<Rows>([&](auto row) { weight[row] = weights[row * weights_stride + stream]; });
      unrolled<Vectors>([&](auto i) {
        const Floats x = load(value + i * width);
        unrolled<Rows>([&](auto row) { isa::accumulate(sums[row][i].raw, weight[row].raw, x.raw); });
      });
    });
  }
  for_each_sum([](Floats sum, float* place) { store(place, sum); });
}

template <Index Rows, class T>
[[gnu::noinline]] IMBREX_FLATTEN void add_weighted_values(const float* weights, Index weights_stride,
                                                          const StreamBlock<T>& values, Matrix<float> mixed) {
  constexpr Index vectors = 4;
  Index column = 0;
  for (; column + vectors * width <= values.size; column += vectors * width)
    add_weighted_columns<Rows, vectors>(weights, weights_stride, values, column, mixed);
  for (; column < values.size; column += width)
    add_weighted_columns<Rows, 1>(weights, weights_stride, values, column, mixed);
}

// Cuts the rows into register tiles, and calls visit(first row, number of rows as a constant) for each. A tile of one
// row would be slow, so the last two tiles share their rows evenly.
template <class Visit>
void for_each_row_tile(Index rows, Visit visit) {
  for (Index first = 0, left = rows; left > 0; left = rows - first) {
    const Index count = left <= most_tile_rows ? left : std::min(most_tile_rows, (left + 1) / 2);
    unrolled<most_tile_rows>([&](auto fewer) {
      if (count == fewer + 1) visit(first, std::integral_constant<Index, decltype(fewer)::value + 1>{});
    });
    first += count;
  }
}

}  // namespace imbrex::tile::cpu
