// The `grid` schedule, one program after another.
#pragma once

#include <algorithm>

#include "imbrex/tile/array.h"
#include "imbrex/tile/checked/row_walk.h"

namespace imbrex::tile::checked {

class GridMemory {
 public:
  template <class... Tags>
  GridMemory(const Progress& progress, const GridWork& work, List<Tags...> /*operands*/) : work_(work) {
    (add<Tags>(progress), ...);
    addresses_.resize(floats_);
  }

  float* start() { return addresses_.data(); }
  Memory& array(const Block& block) { return arrays_[block.array - work_.arrays]; }

  void poison() {
    for (Memory& tile : tiles_) tile.poison();
  }

  Line<> line(const float* address, Index length) {
    const Index offset = address - start();
    const auto number = std::upper_bound(starts_.begin(), starts_.end(), offset) - starts_.begin() - 1;
    return {&tiles_[number], offset - starts_[number], 1, length};
  }

 private:
  template <class Tag>
  void add(const Progress& progress) {
    const std::string name = operand_name(arrays_.size() + tiles_.size());
    if constexpr (Tag::role == Role::tile) {
      tiles_.emplace_back(progress, name + " (scratch)", Index{Tag::rows} * Tag::columns);
      starts_.push_back(floats_);
      floats_ += Index{Tag::rows} * Tag::columns;
    } else {
      arrays_.emplace_back(progress, name, work_.arrays[arrays_.size()].view,
                           Tag::role == Role::out ? Memory::Starts::unwritten : Memory::Starts::written,
                           std::is_same_v<typename Tag::Element, Index> ? sizeof(Index) : 0);
    }
  }

  const GridWork& work_;
  std::vector<Memory> arrays_, tiles_;
  std::vector<Index> starts_;
  std::vector<float> addresses_;  // a tile is known by its place in these, which are never touched
  Index floats_ = 0;
};

struct Program {
  GridMemory* memory;

  static constexpr int stride(int columns) { return columns; }
  static constexpr Index floats(int rows, int columns) { return Index{rows} * columns; }

  Row<RowWalk, Line<>> line(const float* data, int length) const {
    return {{length}, data == nullptr ? Line<>{} : memory->line(data, length)};
  }

  template <class Visit>
  static void each_row(int rows, Visit visit) {
    for (int row = 0; row < rows; ++row) visit(row);
  }

  void fetch(TileMemory tile, const Block& block) const {
    const auto [rows, columns] = block.live(tile);
    for (int row = 0; row < tile.rows; ++row) {
      for (int column = 0; column < tile.columns; ++column) {
        const bool is_live = row < rows && column < columns;
        held(tile).write(Index{row} * tile.columns + column,
                         is_live ? memory->array(block).read(offset_in(block, row, column, "reads")) : 0.F);
      }
    }
  }

  void put(const Block& block, TileMemory tile) const {
    const auto [rows, columns] = block.live(tile);
    for (int row = 0; row < rows; ++row) {
      for (int column = 0; column < columns; ++column) {
        memory->array(block).write(offset_in(block, row, column, "writes"),
                                   held(tile).read(Index{row} * tile.columns + column));
      }
    }
  }

  void multiply(TileMemory c, TileMemory a, TileMemory b) const {
    if (c.data == a.data || c.data == b.data) held(c).progress().fail("has a dot whose sum is one of its factors");
    const std::vector<double> left = values(a), right = values(b);
    std::vector<double> sums = values(c);
    for (Index i = 0; i < c.rows; ++i) {
      for (Index k = 0; k < a.columns; ++k) {
        for (Index j = 0; j < c.columns; ++j)
          sums[i * c.columns + j] += left[i * a.columns + k] * right[k * c.columns + j];
      }
    }
    Index at = 0;
    for (const double sum : sums) held(c).write(at++, static_cast<float>(sum));
  }

  template <class T>
  T element(const Block& block) const {
    return memory->array(block).read<T>(offset_in(block, 0, 0, "reads"));
  }

 private:
  Memory& held(TileMemory tile) const { return *memory->line(tile.data, 0).memory; }

  std::vector<double> values(TileMemory tile) const {
    const Memory& from = held(tile);
    std::vector<double> all(floats(tile.rows, tile.columns));
    Index at = 0;
    for (double& value : all) value = from.read(at++);
    return all;
  }

  // Past the end of a row lies the next one, so the tensor's bounds alone would miss a missing mask.
  Index offset_in(const Block& block, Index row, Index column, const char* verb) const {
    const Index i = block.corner.first + row, j = block.corner.second + column;
    if (i >= 0 && i < block.sizes.first && j >= 0 && j < block.sizes.second)
      return block.offset + row * block.row_stride + column * block.column_stride;
    const Memory& array = memory->array(block);
    array.progress().fail(verb + (" [" + std::to_string(i) + ", " + std::to_string(j) + "] of ") + array.name() +
                          ", which is " + std::to_string(block.sizes.first) + " by " +
                          std::to_string(block.sizes.second) + ". Is a mask missing?");
  }
};

template <class Body>
void grid(const Body& body, const GridWork& work) {
  constexpr typename Body::Operands operands;
  Progress progress{name_of<Body>(), 0, work.tiles, true};
  GridMemory memory(progress, work, operands);
  for (; progress.tile < work.tiles.count(); ++progress.tile) {
    memory.poison();
    run_program(body, operands, work.tiles.at(progress.tile),
                Arguments<Program>{{&memory}, work.arrays, memory.start()});
  }
}

}  // namespace imbrex::tile::checked
