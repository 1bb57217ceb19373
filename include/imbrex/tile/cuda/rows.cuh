// The `rows` schedule: a block takes a run of rows, one after another.
#pragma once

#include <algorithm>
#include <utility>

#include "imbrex/tile/cuda/partial_sums.cuh"
#include "imbrex/tile/cuda/ragged_walk.cuh"

namespace imbrex::tile::cuda {

template <class Walk, class T>
struct TableLines {
  Walk walk;
  const View* view;

  IMBREX_DEVICE auto operator[](Index row) const {
    const Index offset = row * view->column_stride();
    if constexpr (std::is_same_v<T, Index>) {
      return make_row(walk, IndexLine{static_cast<const Index*>(view->data) + offset});
    } else {
      return make_row(walk, Line{entered(*view, offset).data, view->format});
    }
  }
};

// How the rows are cut. The shape alone decides, and so fixes the order of the column sums.
struct RowRuns {
  Index rows_each = 1, per_matrix = 0, count = 0;
  int sums_in_shared[max_operands] = {};  // where a ColumnSum's running totals are, or 0 if they do not fit
};

// A PerRowOut, in registers until the row is done.
struct RowResult {
  float number;
  Index index;

  template <class T>
  IMBREX_DEVICE T& as() {
    if constexpr (std::is_same_v<T, Index>) {
      return index;
    } else {
      return number;
    }
  }
};

// The first that has rows of its own.
template <class... Tags>
IMBREX_KERNEL constexpr int leading_operand(List<Tags...> /*operands*/) {
  int number = 0, found = -1;
  ((found = found < 0 && (Tags::role == Role::in || Tags::role == Role::out) ? number : found, ++number), ...);
  return found < 0 ? 0 : found;
}

// A ColumnSum's view has become one row of partial sums for each run.
template <class Body, class Walk>
struct RowsKernel : KernelLimits<most_row_threads> {
  using Operands = typename Body::Operands;
  Body body;
  Work work;
  RowRuns runs;

  IMBREX_DEVICE void operator()() const { run_all(Operands{}, std::make_index_sequence<Operands::size>{}); }

  template <class... Tags, std::size_t... I>
  IMBREX_DEVICE void run_all(List<Tags...> /*operands*/, std::index_sequence<I...> /*numbers*/) const {
    // In a ragged walk, a column's running sum is another thread's in each row.
    constexpr bool trades_sums = std::is_same_v<Walk, RaggedWalk> && ((Tags::role == Role::column_sum) || ...);
    const Body ready = seeded(body, work.seed);
    IMBREX_NO_UNROLL
    for (Index run = block_number(); run < runs.count; run += grid_blocks()) {
      const Index entry = run < runs.per_matrix ? 0 : run / runs.per_matrix;
      const Index first = (run - entry * runs.per_matrix) * runs.rows_each;
      (start_sums<Tags>(I, run), ...);
      IMBREX_NO_UNROLL
      for (Index row = first; row < first + runs.rows_each && row < work.shape.rows(); ++row) {
        const auto offsets = offsets_of<sizeof...(I)>(work.shape, work.operands, {entry, row, 0});
        RowResult results[sizeof...(I)] = {};
        constexpr int leader = leading_operand(List<Tags...>{});
        const Walk walk = walk_along(entered(work.operands[leader], offsets.at[leader]));
        if (trades_sums) sync_block();
        ready(argument<Tags>(walk, I, offsets.at[I], run, results[I])...);
        (write_result<Tags>(I, offsets.at[I], results[I]), ...);
      }
      if (trades_sums) sync_block();
      (finish_sums<Tags>(I, run), ...);
    }
  }

  IMBREX_DEVICE Walk walk_along([[maybe_unused]] AnyMatrix leader = {}) const {
    if constexpr (std::is_same_v<Walk, RaggedWalk>) {
      return Walk::along(work.shape.columns(), leader);
    } else {
      return {work.shape.columns()};
    }
  }

  template <class Tag>
  IMBREX_DEVICE decltype(auto) argument(Walk walk, int operand, Index offset, Index run, RowResult& result) const {
    const View& view = work.operands[operand];
    if constexpr (Tag::role == Role::column_sum) {
      return make_row(walk, running_sums(operand, run));
    } else if constexpr (Tag::role == Role::table) {
      return TableLines<Walk, typename Tag::Element>{walk, &view};
    } else if constexpr (Tag::role == Role::per_row) {
      return read(static_cast<const typename Tag::Element*>(view.data) + offset);
    } else if constexpr (Tag::role == Role::per_row_out) {
      return result.as<typename Tag::Element>();
    } else if constexpr (Tag::role == Role::position) {
      return make_row(walk, Counter{static_cast<std::uint32_t>(offset), 1});
    } else if constexpr (Tag::role == Role::out) {
      return make_row(walk, OutputLine{{entered(view, offset).data, view.format}});
    } else {
      return make_row(walk, Line{entered(view, offset).data, view.format});
    }
  }

  template <class Tag>
  IMBREX_DEVICE void write_result(int operand, Index offset, RowResult result) const {
    if constexpr (Tag::role == Role::per_row_out) {
      using T = typename Tag::Element;
      auto* data = static_cast<T*>(work.operands[operand].data);
      if (data != nullptr && thread_number() == 0) write(data + offset, result.as<T>());
    }
  }

  IMBREX_DEVICE float* partial_sums(int operand, Index run) const {
    return static_cast<float*>(work.operands[operand].data) + run * work.shape.columns();
  }

  IMBREX_DEVICE float* running_sums(int operand, Index run) const {
    const int offset = runs.sums_in_shared[operand];
    return offset > 0 ? reinterpret_cast<float*>(shared_memory() + offset) : partial_sums(operand, run);
  }

  template <class Tag>
  IMBREX_DEVICE void start_sums(int operand, Index run) const {
    if constexpr (Tag::role == Role::column_sum) store(make_row(walk_along(), running_sums(operand, run)) = 0.F);
  }

  template <class Tag>
  IMBREX_DEVICE void finish_sums(int operand, Index run) const {
    if constexpr (Tag::role == Role::column_sum) {
      const Walk walk = walk_along();
      if (runs.sums_in_shared[operand] > 0)
        store(make_row(walk, partial_sums(operand, run)) = make_row(walk, running_sums(operand, run)));
    }
  }
};

// 4 or 8 if all the rows are whole chunks of floats or of halves, and otherwise 1.
template <class... Tags>
int chunk_width(const Work& work, List<Tags...> /*operands*/) {
  constexpr Role roles[] = {Tags::role...};
  constexpr bool floats[] = {std::is_same_v<typename Tags::Element, float>...};
  const int bytes = bytes_of(work.operands[leading_operand(List<Tags...>{})].format), width = chunk_bytes / bytes;
  for (std::size_t i = 0; i < sizeof...(Tags); ++i) {
    const View& view = work.operands[i];
    const bool is_table = roles[i] == Role::table;
    const bool is_line = is_table || roles[i] == Role::in || roles[i] == Role::out || roles[i] == Role::per_column;
    if (!is_line || !floats[i] || view.data == nullptr) continue;
    if (bytes_of(view.format) != bytes || !has_aligned_lines(view) || (is_table && view.column_stride() % width != 0))
      return 1;
  }
  return work.shape.columns() % width == 0 ? width : 1;
}

template <class Walk, int Width, class Body, class... Tags>
void launch_rows(const Context& context, const Body& body, const Work& work, List<Tags...> /*operands*/) {
  constexpr Role roles[] = {Tags::role...};
  constexpr Index wanted_runs = 1024, fewest_rows = 8, most_shared = 48 << 10, stops_per_thread = 2;
  const Shape& shape = work.shape;
  RowRuns runs;
  if (((Tags::role == Role::column_sum) || ...))
    runs.rows_each = std::max(fewest_rows, ceil_div(shape.rows(), ceil_div(wanted_runs, shape.batch())));
  runs.per_matrix = ceil_div(shape.rows(), runs.rows_each);
  runs.count = shape.batch() * runs.per_matrix;

  Temporaries temporaries(context);
  Work with_partials = work;
  const Index sums_bytes = round_up(shape.columns() * Index{sizeof(float)}, chunk_bytes);
  int shared_bytes = exchange_bytes;
  for (std::size_t i = 0; i < sizeof...(Tags); ++i) {
    if (roles[i] != Role::column_sum) continue;
    with_partials.operands[i] = {temporaries.take<float>(runs.count * shape.columns())};
    if (shared_bytes + sums_bytes <= most_shared)
      runs.sums_in_shared[i] = std::exchange(shared_bytes, shared_bytes + sums_bytes);
  }
  const Index threads = round_up(ceil_div(shape.columns(), stops_per_thread * Width), warp_width);
  launch(context,
         {std::min(runs.count, most_looping_blocks), static_cast<int>(std::min<Index>(threads, most_row_threads)),
          shared_bytes},
         RowsKernel<Body, Walk>{{}, body, with_partials, runs});

  for (std::size_t i = 0; i < sizeof...(Tags); ++i) {
    const View& totals = work.operands[i];
    if (roles[i] != Role::column_sum || totals.data == nullptr) continue;
    const Index sums = totals.distinct_matrices(shape);
    add_partial_sums(context, static_cast<const float*>(with_partials.operands[i].data), sums, runs.count / sums, shape,
                     totals);
  }
}

template <class Body>
void rows(const Context& context, const Body& body, const Work& work) {
  constexpr typename Body::Operands operands;
  switch (chunk_width(work, operands)) {
    case 4: return launch_rows<RowWalk<4>, 4>(context, body, work, operands);
    case 8: return launch_rows<RowWalk<8>, 8>(context, body, work, operands);
    default: return launch_rows<RaggedWalk, strip_width>(context, body, work, operands);
  }
}

}  // namespace imbrex::tile::cuda
