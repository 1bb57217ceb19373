// A plain `rows` schedule: a warp takes a chunk of rows, and reads each row again for every pass. It is
// compiled to keep the kernels portable, and has not been run.
#pragma once

#include <utility>

#include "imbrex/tile/context.h"
#include "imbrex/tile/cuda/cursor.cuh"
#include "imbrex/tile/row.h"

namespace imbrex::tile::cuda {

constexpr Index chunk_rows = 16;

struct WarpWalk {
  static constexpr bool can_keep = false;
  Index length;
  int lane;

  template <class Visit>
  IMBREX_KERNEL void each(Visit visit) const {
    for (Index column = lane; column < length; column += warp_width) visit(Cursor{column});
  }

  template <class Fold, class... E>
  IMBREX_KERNEL Totals<float, sizeof...(E)> reduce(Fold fold, const E&... values) const {
    return {{fold_row(fold, values)...}};
  }

 private:
  template <class Fold, class E>
  IMBREX_KERNEL float fold_row(Fold fold, const E& value) const {
    float total = Fold::identity;
    each([&](Cursor cursor) { total = fold(total, value.at(cursor)); });
#ifdef __CUDA_ARCH__
    for (int distance = warp_width / 2; distance > 0; distance /= 2)
      total = fold(total, __shfl_xor_sync(~0U, total, distance));
#endif
    return total;
  }
};

// A ColumnSum's view has become one row of partial sums for each chunk. A lane always has the same columns.
template <class Tag>
__device__ decltype(auto) argument(const View& view, const Shape& shape, WarpWalk walk, Index chunk, Index entry,
                                   Index row) {
  if constexpr (Tag::role == Role::column_sum) {
    return make_row(walk, static_cast<float*>(view.data) + chunk * shape.columns());
  } else if constexpr (Tag::role == Role::table) {
    using T = typename Tag::Element;
    return TableRows<WarpWalk, T>{walk, static_cast<const T*>(view.data), view.column_stride()};
  } else if constexpr (Tag::role == Role::per_row || Tag::role == Role::per_row_out) {
    return *pointer_to<Tag>(view, shape, entry, row, 0);  // every lane writes the same value
  } else {
    return make_row(walk, pointer_to<Tag>(view, shape, entry, row, 0));
  }
}

template <class Body, class... Tags, std::size_t... I>
__device__ void rows_grid(const Body& body, const Work& work, List<Tags...> /*operands*/,
                          std::index_sequence<I...> /*numbers*/) {
  const Shape& shape = work.shape;
  const WarpWalk walk{shape.columns(), static_cast<int>(threadIdx.x)};
  const Index chunks = ceil_div(shape.rows(), chunk_rows);
  for (Index chunk = blockIdx.x; chunk < shape.batch() * chunks; chunk += gridDim.x) {
    const Index first = chunk % chunks * chunk_rows;
    for (Index row = first; row < first + chunk_rows && row < shape.rows(); ++row) {
      body(argument<Tags>(work.operands[I], shape, walk, chunk, chunk / chunks, row)...);
    }
  }
}

template <class Body>
__global__ void rows_kernel(Body body, Work work) {
  using Operands = typename Body::Operands;
  rows_grid(body, work, Operands{}, std::make_index_sequence<Operands::size>{});
}

template <class T>
__global__ void add_partials(const float* partials, Index sums, Index terms, Shape shape, View totals) {
  const Index columns = shape.columns(), step = Index{gridDim.x} * block_threads;
  for (Index at = Index{blockIdx.x} * block_threads + threadIdx.x; at < sums * columns; at += step) {
    const Index entry = at / columns, column = at % columns;
    float total = 0;
    for (Index term = 0; term < terms; ++term) total += partials[(entry * terms + term) * columns + column];
    *totals.matrix<T>(shape, entry).at(0, column) = static_cast<T>(total);
  }
}

template <class Body, class... Tags>
void launch_rows(const Context& context, const Body& body, const Work& work, List<Tags...> tags) {
  constexpr Role roles[] = {Tags::role...};
  const Shape& shape = work.shape;
  const auto stream = static_cast<cudaStream_t>(context.stream);
  const Index chunks = shape.batch() * ceil_div(shape.rows(), chunk_rows);

  Temporaries temporaries(context);
  Work chunked = work;
  for (int i = 0; i < tags.size; ++i) {
    if (roles[i] != Role::column_sum) continue;
    chunked.operands[i].data = temporaries.take<float>(chunks * shape.columns());
    cudaMemsetAsync(chunked.operands[i].data, 0, chunks * shape.columns() * sizeof(float), stream);
  }
  rows_kernel<<<blocks_for(chunks), warp_width, 0, stream>>>(body, chunked);
  for (int i = 0; i < tags.size; ++i) {
    const View& totals = work.operands[i];
    if (roles[i] != Role::column_sum || totals.data == nullptr) continue;
    const Index sums = totals.distinct_matrices(shape);
    add_partials<float><<<blocks_for(ceil_div(sums * shape.columns(), block_threads)), block_threads, 0, stream>>>(
        static_cast<const float*>(chunked.operands[i].data), sums, chunks / sums, shape, totals);
  }
  check_launch();
}

template <class Body>
void rows(const Context& context, const Body& body, const Work& work) {
  launch_rows(context, body, work, typename Body::Operands{});
}

}  // namespace imbrex::tile::cuda
