// The `map` schedule: tiles of elements. Operands that a body cannot use where they lie are staged through L1.
#pragma once

#include <array>

#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

// One operand's part of a tile.
struct TileOperand {
  void* data;
  Index offset, row_stride, column_stride;
  Format format;
  bool streams;

  static TileOperand of(const View& view, const Shape& shape, Index entry) {
    return {view.data, view.offset(shape, entry), view.row_stride(), view.column_stride(), view.format, false};
  }

  TileOperand from(Index row, Index column) const {
    return {data, offset + row * row_stride + column * column_stride, row_stride, column_stride, format, streams};
  }

  AnyMatrix matrix() const {
    return {AnyMatrix{data, 0, 1, format}.from(0, offset).data, row_stride, column_stride, format};
  }

  template <class Tag, bool IsMixed>
  auto row(Index number) const {
    const Index start = offset + number * row_stride;
    [[maybe_unused]] const Format own = IsMixed ? format : Format::float32;
    [[maybe_unused]] const auto first = [&]() -> void* { return static_cast<char*>(data) + start * bytes_of(own); };
    if constexpr (Tag::role == Role::position) {
      return Counter{static_cast<std::uint32_t>(start), static_cast<std::uint32_t>(column_stride)};
    } else if constexpr (Tag::role == Role::out) {
      return output_at<IsMixed>(first(), own, streams);
    } else if constexpr (Tag::role == Role::in) {
      return input_at<IsMixed>(first(), own, usual_read_ahead(own));
    } else {
      return static_cast<float*>(first());
    }
  }
};

template <bool IsMixed, class Body, class... Tags, std::size_t... I>
IMBREX_FLATTEN void map_tile(const Body body, List<Tags...> tags, std::index_sequence<I...> /*numbers*/,
                             const TileOperand* operands, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    [&](auto... pointers) {
      for_each_wide_cursor(0, columns, [&](auto cursor) { map_elements(body, tags, cursor, pointers...); });
    }(operands[I].template row<Tags, IsMixed>(row)...);
  }
}

constexpr Index staged_elements = 2048;  // a few such buffers fit L1

// Runs a body on a tile. This is also a GEMM's epilogue.
struct TileFunction {
  using Run = void (*)(const void* body, const TileOperand* operands, Index rows, Index columns);

  Run run;
  const void* body;
  int operands;
  std::array<Role, max_operands> roles;
  Run run_mixed = nullptr;  // It also takes bfloat16. Without it, those operands are staged.

  bool needs_staging(int number, const TileOperand& operand) const {
    const bool format_suits = operand.format == Format::float32 ||
                              (run_mixed != nullptr && converts_in_registers(roles[number], operand.format));
    return operand.data != nullptr && (operand.column_stride != 1 || !format_suits);
  }

  // `buffer` has `staged_elements` for each operand that needs staging, and if any does, they hold the tile.
  void operator()(const TileOperand* memory, Index rows, Index columns, float* buffer) const {
    const Index stride = round_up(columns, width);
    TileOperand tile[max_operands];
    bool is_mixed = false;
    for (int i = 0; i < operands; ++i) {
      tile[i] = memory[i];
      if (!needs_staging(i, memory[i])) {
        if (memory[i].data == nullptr) tile[i].format = Format::float32;
        is_mixed |= tile[i].format != Format::float32;
        continue;
      }
      tile[i] = {buffer, 0, stride, 1, Format::float32, false};
      if (roles[i] != Role::out) stage(memory[i].matrix(), rows, columns, buffer, stride);
      buffer += staged_elements;
    }
    (is_mixed ? run_mixed : run)(body, tile, rows, columns);
    for (int i = 0; i < operands; ++i) {
      if (needs_staging(i, memory[i]) && roles[i] != Role::in)
        unstage(static_cast<float*>(tile[i].data), stride, rows, columns, memory[i].matrix());
    }
  }
};

template <bool IsMixed, class Body, class... Tags>
void run_on_tile(const void* body, const TileOperand* operands, Index rows, Index columns) {
  map_tile<IsMixed>(*static_cast<const Body*>(body), List<Tags...>{}, std::index_sequence_for<Tags...>{}, operands,
                    rows, columns);
}

// `WithMixed` compiles the body a second time, for mixed formats. Its branches would slow float32 down.
template <bool WithMixed = false, class Body, class... Tags>
TileFunction tile_function(const Body& body, List<Tags...> /*operands*/) {
  TileFunction function{run_on_tile<false, Body, Tags...>, &body, sizeof...(Tags), {Tags::role...}};
  if constexpr (WithMixed && ((Tags::role != Role::in_out) && ...))
    function.run_mixed = run_on_tile<true, Body, Tags...>;
  return function;
}

class MapSchedule {
 public:
  MapSchedule(const TileFunction& function, const Work& work) : function_(function), work_(work) {
    bool transposes = false;
    for (int i = 0; i < function.operands; ++i) {
      const View& view = work.operands[i];
      const bool staged = function.needs_staging(i, TileOperand::of(view, work.shape, 0));
      streams_[i] = function.roles[i] == Role::out && should_stream(work.shape, view);
      transposes |= staged && view.row_stride() == 1 && view.column_stride() > 1;
      buffers_ += static_cast<int>(staged);
    }
    const Index elements = buffers_ > 0 ? staged_elements : elements_per_worker / 2;
    tile_columns_ =
        std::min(round_up(work.shape.columns(), width), transposes ? elements / (2 * line_floats) : elements);
    tile_rows_ = elements / tile_columns_;
  }

  void run(const Context& context) const {
    const Shape& shape = work_.shape;
    const Index across = ceil_div(shape.columns(), tile_columns_), down = ceil_div(shape.rows(), tile_rows_);
    const Index tasks = shape.batch() * down * across;
    const int workers = workers_for(context, tasks, shape.elements());
    Temporaries temporaries(context);
    const WorkerScratch scratch(temporaries, workers, buffers_ * staged_elements);
    const auto run_task = [&](Index task, int worker) {
      run_tile(task / across / down, task / across % down * tile_rows_, task % across * tile_columns_, scratch[worker]);
    };
    for_each_task(context, tasks, workers, run_task);
  }

 private:
  void run_tile(Index entry, Index row, Index column, float* buffer) const {
    const Index rows = std::min(tile_rows_, work_.shape.rows() - row);
    const Index columns = std::min(tile_columns_, work_.shape.columns() - column);
    TileOperand tile[max_operands];
    for (int i = 0; i < function_.operands; ++i) {
      tile[i] = TileOperand::of(work_.operands[i], work_.shape, entry).from(row, column);
      tile[i].streams = streams_[i];
    }
    function_(tile, rows, columns, buffer);
  }

  const TileFunction& function_;
  const Work& work_;
  bool streams_[max_operands] = {};
  int buffers_ = 0;
  Index tile_rows_ = 0, tile_columns_ = 0;
};

inline void map(const Context& context, const TileFunction& function, const Work& work) {
  MapSchedule(function, work).run(context);
}

}  // namespace imbrex::tile::cpu
