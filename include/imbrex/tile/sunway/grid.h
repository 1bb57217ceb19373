// The `grid` schedule on a compute core, which runs whole programs with their tiles in LDM.
#pragma once

#include "imbrex/tile/array.h"
#include "imbrex/tile/sunway/micro_kernel.h"
#include "imbrex/tile/sunway/row_walk.h"

namespace imbrex::tile::sunway {

struct Program : TileLayout {
  static Row<RowWalk, Line> line(float* data, int length) { return {{length}, {data, nullptr}}; }

  template <class Visit>
  static void each_row(int rows, Visit visit) {
    for (int row = 0; row < rows; ++row) visit(row);
  }

  static void fetch(TileMemory tile, const Block& block) {
    const auto [rows, columns] = block.live(tile);
    const auto from = block.matrix().as<const float>();
    const Matrix<float> to = matrix_of(tile);
    for (int row = 0; row < tile.rows && (rows < tile.rows || columns < tile.columns); ++row)
      tile::store(line(to.at(row, 0), tile.columns) = 0.F);
    Transfers transfers;
    const Matrix<float> fetched = transfers.get(to.data, to.row_stride, from, rows, columns);
    transfers.wait();
    if (from.row_stride == 0 || from.column_stride == 0) rearrange(fetched, to, rows, columns);
  }

  static void put(const Block& block, TileMemory tile) {
    const auto [rows, columns] = block.live(tile);
    Transfers transfers;
    transfers.put(block.matrix().as<float>(), tile.data, tile.stride, rows, columns);
    transfers.wait();
  }

  static void multiply(TileMemory c, TileMemory a, TileMemory b) {
    sunway::multiply({matrix_of(a), matrix_of(b), matrix_of(c), c.rows, c.columns, a.columns, true});
  }

  template <class T>
  static T element(const Block& block) {
    T value{};
    CRTS_dma_get(&value, static_cast<T*>(block.array->view.data) + block.offset, sizeof value);
    return value;
  }

  static Matrix<float> matrix_of(TileMemory tile) { return {tile.data, tile.stride, 1}; }
};

template <class Body>
void grid(const Job& job) {
  constexpr typename Body::Operands operands;
  const GridWork& work = job.plan_as<GridPlan>().work;
  const Share share = share_of_core(work.tiles.count(), job.groups);
  if (share.count == 0) return;
  Arena arena;
  const Arguments<Program> arguments{{}, work.arrays, arena.take(tile_floats<Program>(operands))};
  for (Index number = 0; number < share.count; ++number)
    run_program(job.body_as<Body>(), operands, work.tiles.at(share[number]), arguments);
}

}  // namespace imbrex::tile::sunway
