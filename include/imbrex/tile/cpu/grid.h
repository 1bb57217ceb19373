// The `grid` schedule: a task is one program, whose tiles stay in its worker's cache.
#pragma once

#include "imbrex/tile/array.h"
#include "imbrex/tile/cpu/drivers.h"

namespace imbrex::tile::cpu {

struct Program {
  const Drivers* drivers;

  // An odd number of lines, which spreads a column over all the cache's sets.
  static constexpr int stride(int columns) {
    return static_cast<int>((ceil_div(columns, line_floats) | 1) * line_floats);
  }
  static constexpr Index floats(int rows, int columns) { return Index{rows} * stride(columns); }
  static Row<RowWalk, float*> line(float* data, int length) { return {{length}, data}; }

  template <class Visit>
  IMBREX_FLATTEN static void each_row(int rows, Visit visit) {
    for (int row = 0; row < rows; ++row) visit(row);
  }

  void fetch(TileMemory tile, const Block& block) const {
    const auto [rows, columns] = block.live(tile);
    if (rows > 0) drivers->stage(block.matrix(), rows, columns, tile.data, tile.stride);
    for (Index row = columns < tile.columns ? 0 : rows; row < tile.rows; ++row) {
      float* start = tile.data + row * tile.stride;
      std::fill(start + (row < rows ? columns : 0), start + tile.columns, 0.F);
    }
  }

  void put(const Block& block, TileMemory tile) const {
    const auto [rows, columns] = block.live(tile);
    if (rows > 0) drivers->unstage(tile.data, tile.stride, rows, columns, block.matrix());
  }

  void multiply(TileMemory c, TileMemory a, TileMemory b) const {
    Prefetcher nothing;
    drivers->multiply(c, a, b, nothing);
  }

  template <class T>
  static T element(const Block& block) {
    if constexpr (std::is_same_v<T, float>) {
      float value = 0;
      with_elements(block.matrix(), [&](auto matrix) { value = static_cast<float>(*matrix.data); });
      return value;
    } else {
      return static_cast<const T*>(block.array->view.data)[block.offset];
    }
  }
};

template <class Body>
void grid(const Context& context, const Drivers& drivers, const Body& body, const GridWork& work) {
  constexpr typename Body::Operands operands;
  const Index tasks = work.tiles.count();
  const auto workers = static_cast<int>(std::clamp<Index>(tasks, 1, context.threads.count));
  Temporaries temporaries(context);
  const WorkerScratch scratch(temporaries, workers, tile_floats<Program>(operands));
  for_each_task(context, tasks, workers, [&](Index task, int worker) {
    run_program(body, operands, work.tiles.at(task), Arguments<Program>{{&drivers}, work.arrays, scratch[worker]});
  });
}

}  // namespace imbrex::tile::cpu
