// The `rows` schedule: a task is a chunk of rows, and each row stays in cache between its passes.
#pragma once

#include "imbrex/tile/cpu/rows/row_walk.h"
#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

// A table of another format is converted a row at a time, so a row lasts until the next is asked for.
struct ConvertedRows {
  RowWalk walk;
  AnyMatrix table;
  float* buffer;

  Row<RowWalk, const float*> operator[](Index row) const {
    if (table.is_float()) return {walk, table.as<const float>().at(row, 0)};
    stage(table.from(row, 0), 1, walk.length, buffer, 0);
    return {walk, buffer};
  }
};

// One operand's part of a chunk. Scratch and a chunk's column sums are one row, with a stride of zero.
struct ChunkOperand {
  void* data;
  Index offset, row_stride, ahead;
  bool streams;
  Format format;
  float* buffer;  // It holds one row, if the body cannot use the operand in its own format.

  AnyMatrix matrix() const { return {AnyMatrix{data, 0, 1, format}.from(0, offset).data, row_stride, 1, format}; }

  template <class Tag, bool IsMixed>
  decltype(auto) row(RowWalk walk, Index number) const {
    using T = typename Tag::Element;
    const Index start = offset + number * row_stride;
    [[maybe_unused]] const Format own = IsMixed ? format : Format::float32;
    [[maybe_unused]] const auto first = [&]() -> void* { return static_cast<char*>(data) + start * bytes_of(own); };
    if constexpr (Tag::role == Role::position) {
      return make_row(walk, Counter{static_cast<std::uint32_t>(start), 1});
    } else if constexpr (Tag::role == Role::in) {
      return make_row(walk, input_at<IsMixed>(first(), own, ahead));
    } else if constexpr (Tag::role == Role::out) {
      return make_row(walk, output_at<IsMixed>(first(), own, streams));
    } else if constexpr (Tag::role == Role::table && std::is_same_v<T, float>) {
      return ConvertedRows{walk, matrix(), buffer};
    } else if constexpr (Tag::role == Role::table) {
      return TableRows<RowWalk, T>{walk, static_cast<const T*>(data), row_stride};
    } else if constexpr (Tag::role == Role::per_row || Tag::role == Role::per_row_out) {
      return (static_cast<T*>(data)[start]);
    } else {
      return make_row(walk, static_cast<T*>(data) + start);
    }
  }
};

template <bool IsMixed, class Body, class... Tags, std::size_t... I>
IMBREX_FLATTEN void run_chunk(const Body body, List<Tags...> /*operands*/, std::index_sequence<I...> /*numbers*/,
                              const ChunkOperand* operands, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) body(operands[I].template row<Tags, IsMixed>(RowWalk{columns}, row)...);
}

// Adds up `count` rows of partial sums by halves, which keeps the rounding error small.
template <class At>
Floats sum_partials(At cursor, const float* partials, Index stride, Index count) {
  if (count > 16) {
    return sum_partials(cursor, partials, stride, count / 2) +
           sum_partials(cursor, partials + count / 2 * stride, stride, count - count / 2);
  }
  Floats total = cursor.load(partials);
  for (Index row = 1; row < count; ++row) total = total + cursor.load(partials + row * stride);
  return total;
}

// Runs a body on a chunk.
struct ChunkFunction {
  using Run = void (*)(const void* body, const ChunkOperand* operands, Index rows, Index columns);

  Run run;
  const void* body;
  int operands;
  Role roles[max_operands];
  Run run_mixed = nullptr;  // It also takes bfloat16. Without it, those operands pass through a buffer.
};

template <bool IsMixed, class Body, class... Tags>
void run_on_chunk(const void* body, const ChunkOperand* operands, Index rows, Index columns) {
  run_chunk<IsMixed>(*static_cast<const Body*>(body), List<Tags...>{}, std::index_sequence_for<Tags...>{}, operands,
                     rows, columns);
}

// `WithMixed` compiles the body a second time, for mixed formats. A body with a table is left out, since it may add the
// table's rows up in its output, which then has to be in float.
template <bool WithMixed = false, class Body, class... Tags>
ChunkFunction chunk_function(const Body& body, List<Tags...> /*operands*/) {
  ChunkFunction function{run_on_chunk<false, Body, Tags...>, &body, sizeof...(Tags), {Tags::role...}};
  if constexpr (WithMixed && ((Tags::role != Role::table) && ...))
    function.run_mixed = run_on_chunk<true, Body, Tags...>;
  return function;
}

class RowsSchedule {
 public:
  RowsSchedule(const ChunkFunction& function, const Work& work)
      : work_(work), function_(function), operands_(function.operands), roles_(function.roles) {}

  void run(const Context& context) {
    const Shape& shape = work_.shape;
    padded_columns_ = round_up(shape.columns(), line_floats);
    // A chunk's size fixes the order of column sums, so it depends on the shape alone.
    chunk_rows_ = count(Role::column_sum) > 0
                      ? std::clamp<Index>(shape.batch() * shape.rows() / 128, 16, 256)
                      : ceil_div(elements_per_worker / 2, std::max(padded_columns_, line_floats));
    chunks_ = ceil_div(shape.rows(), chunk_rows_);
    const Index tasks = shape.batch() * chunks_;
    const int workers = workers_for(context, tasks, shape.elements());

    Temporaries temporaries(context);
    for (int i = 0; i < operands_; ++i) {
      converted_ += static_cast<Index>(needs_buffer(i));
      if (work_.operands[i].format != Format::float32 && !needs_buffer(i)) run_ = function_.run_mixed;
    }
    const WorkerScratch scratch(temporaries, workers, (count(Role::scratch) + converted_) * padded_columns_);
    for (int i = 0; i < operands_; ++i) {
      if (roles_[i] == Role::column_sum) partials_[i] = temporaries.take<float>(tasks * padded_columns_);
    }
    for_each_task(context, tasks, workers, [&](Index task, int worker) { run_task(task, scratch[worker]); });
    finish_column_sums(context);
  }

 private:
  Index count(Role role) const { return std::count(roles_, roles_ + operands_, role); }

  bool needs_buffer(int operand) const {
    const Format format = work_.operands[operand].format;
    return format != Format::float32 &&
           (function_.run_mixed == nullptr || !converts_in_registers(roles_[operand], format));
  }

  // Prefetching reaches into the next row, so that memory stays busy during the passes that only use the cache.
  Index read_ahead(const View& view) const {
    const Index distance = usual_read_ahead(view.format), longest_row = 4 * distance;  // A few next rows must fit L1.
    const Index columns = std::max<Index>(work_.shape.columns(), 1);
    return columns > longest_row ? distance : ceil_div(distance, columns) * view.row_stride();
  }

  void run_task(Index task, float* scratch) const {
    const Shape& shape = work_.shape;
    const Index entry = task / chunks_, first = task % chunks_ * chunk_rows_;
    ChunkOperand chunk[max_operands] = {};
    for (int i = 0; i < operands_; ++i) {
      const View& view = work_.operands[i];
      const bool needs_room = roles_[i] == Role::scratch || needs_buffer(i);
      float* room = needs_room ? std::exchange(scratch, scratch + padded_columns_) : nullptr;
      if (roles_[i] == Role::scratch) {
        chunk[i].data = room;
      } else if (roles_[i] == Role::table) {
        chunk[i] = {view.data, 0, view.column_stride(), 0, false, view.format, room};
      } else if (roles_[i] == Role::column_sum) {
        chunk[i].data = partials_[i] + task * padded_columns_;
        std::fill_n(partials_[i] + task * padded_columns_, padded_columns_, 0.F);
      } else {
        chunk[i] = {view.data,
                    view.offset(shape, entry) + first * view.row_stride(),
                    view.row_stride(),
                    read_ahead(view),
                    roles_[i] == Role::out && view.data != nullptr && should_stream(shape, view),
                    view.format,
                    room};
      }
    }
    const Index rows = std::min(chunk_rows_, shape.rows() - first);
    if (converted_ == 0) return run_(function_.body, chunk, rows, shape.columns());
    for (Index row = 0; row < rows; ++row) run_converted_row(chunk, row);
  }

  void run_converted_row(const ChunkOperand* chunk, Index number) const {
    const Index columns = work_.shape.columns();
    ChunkOperand row[max_operands];
    for (int i = 0; i < operands_; ++i) {
      row[i] = chunk[i];
      if (roles_[i] == Role::table) continue;
      row[i].offset += number * chunk[i].row_stride;
      if (chunk[i].buffer == nullptr) continue;
      if (roles_[i] == Role::in) stage(row[i].matrix(), 1, columns, chunk[i].buffer, 0);
      row[i] = {chunk[i].buffer, 0, 0, 0, false, Format::float32, nullptr};
    }
    run_(function_.body, row, 1, columns);
    for (int i = 0; i < operands_; ++i) {
      if (roles_[i] == Role::out && chunk[i].buffer != nullptr)
        unstage(chunk[i].buffer, 0, 1, columns, chunk[i].matrix().from(number, 0));
    }
  }

  // Adds up the chunks' partial sums, for all the operands in one parallel region. A task takes a block of columns.
  void finish_column_sums(const Context& context) const {
    const Shape& shape = work_.shape;
    int wanted[max_operands] = {}, count = 0;
    Index matrices = 1;
    for (int i = 0; i < operands_; ++i) {
      if (roles_[i] != Role::column_sum || work_.operands[i].data == nullptr) continue;
      wanted[count++] = i;
      matrices = std::max(matrices, work_.operands[i].distinct_matrices(shape));
    }
    if (count == 0) return;
    const Index lines = padded_columns_ / line_floats, rows_of_sums = count * matrices;
    const int workers = workers_for(context, rows_of_sums * lines, count * shape.batch() * chunks_ * shape.columns());
    const Index blocks = std::max(ceil_div(lines, 16), std::min(lines, ceil_div(workers, rows_of_sums)));
    for_each_task(context, rows_of_sums * blocks, workers, [&](Index task, int /*worker*/) {
      const Index block = task % blocks, first = share(lines, blocks, block) * line_floats;
      const Index end = std::min(share(lines, blocks, block + 1) * line_floats, shape.columns());
      add_partials(wanted[task / blocks / matrices], task / blocks % matrices, {first, end - first});
    });
  }

  void add_partials(int operand, Index entry, Span columns) const {
    const Shape& shape = work_.shape;
    const View& view = work_.operands[operand];
    const Index sums = view.distinct_matrices(shape), terms = shape.batch() * chunks_ / sums;
    if (entry >= sums) return;  // Another operand has a sum for each matrix, and this has one for all.
    const float* partials = partials_[operand] + entry * terms * padded_columns_;
    float* total = view.matrix<float>(shape, entry).data;
    for_each_cursor(columns.first, columns.end(),
                    [&](auto cursor) { cursor.store(total, sum_partials(cursor, partials, padded_columns_, terms)); });
  }

  const Work& work_;
  const ChunkFunction& function_;
  int operands_;
  const Role* roles_;
  float* partials_[max_operands] = {};
  Index padded_columns_ = 0, chunk_rows_ = 0, chunks_ = 0;
  Index converted_ = 0;  // So many operands pass through a buffer.
  ChunkFunction::Run run_ = function_.run;
};

inline void rows(const Context& context, const ChunkFunction& function, const Work& work) {
  RowsSchedule(function, work).run(context);
}

}  // namespace imbrex::tile::cpu
