// The `grid` schedule: a block is one program. Its tiles lie in shared memory, and its warps share their rows.
#pragma once

#include <stdexcept>

#include "imbrex/tile/array.h"
#include "imbrex/tile/cuda/fragments.cuh"
#include "imbrex/tile/cuda/row_walk.cuh"
#include "imbrex/tile/room.h"

namespace imbrex::tile::cuda {

constexpr int program_threads = 256;

// Every statement ends at a barrier.
struct Program {
  static constexpr int warps = program_threads / warp_width;
  bool in_tf32;

  // The eight rows of a fragment then start in different banks.
  IMBREX_KERNEL static constexpr int stride(int columns) { return columns == 1 ? 1 : (columns + 7) / 8 * 8 + 4; }
  IMBREX_KERNEL static constexpr Index floats(int rows, int columns) { return Index{rows} * stride(columns); }
  IMBREX_DEVICE static Row<RowWalk<1, true>, float*> line(float* data, int length) { return {{length}, data}; }

  template <class Visit>
  IMBREX_DEVICE static void each_row(int rows, Visit visit) {
    for (auto row = static_cast<int>(warp_number()); row < rows; row += warps) visit(row);
    sync_block();
  }

  IMBREX_DEVICE static void fetch(TileMemory tile, const Block& block) {
    const AnyMatrix from = block.matrix();
    const Pair<int> live = block.live(tile);
    each_element(tile, from, [&](int row, int column, float* held) {
      const bool is_live = row < live.first && column < live.second;
      write(held, is_live ? read_element(from.from(row, column).data, from.format, 0) : 0.F);
    });
  }

  IMBREX_DEVICE static void put(const Block& block, TileMemory tile) {
    const AnyMatrix to = block.matrix();
    const Pair<int> live = block.live(tile);
    each_element(tile, to, [&](int row, int column, const float* held) {
      if (row < live.first && column < live.second) write_element(to.from(row, column).data, to.format, 0, read(held));
    });
  }

  IMBREX_DEVICE void multiply(TileMemory c, TileMemory a, TileMemory b) const {
    in_tf32 ? multiply_on<Tf32Atom>(c, a, b) : multiply_on<SplitAtom>(c, a, b);
    sync_block();
  }

  template <class T>
  IMBREX_DEVICE static T element(const Block& block) {
    const View& view = block.array->view;
    if constexpr (std::is_same_v<T, float>) {
      return read_element(view.data, view.format, block.offset);
    } else {
      return read(static_cast<const T*>(view.data) + block.offset);
    }
  }

 private:
  IMBREX_DEVICE static float* at(TileMemory tile, int row, int column) {
    return tile.data + (row * tile.stride + column);
  }

  IMBREX_DEVICE static std::uint32_t bits_or_zero(TileMemory tile, int row, int column) {
    return row < tile.rows && column < tile.columns ? to_bits(read(at(tile, row, column))) : 0;
  }

  // Neighbouring threads take elements that are neighbours in global memory.
  template <class Visit>
  IMBREX_DEVICE static void each_element(TileMemory tile, AnyMatrix global, Visit visit) {
    const bool goes_down = global.row_stride == 1;
    for (auto i = static_cast<int>(thread_number()); i < tile.rows * tile.columns; i += program_threads) {
      const int row = goes_down ? i % tile.rows : i / tile.columns,
                column = goes_down ? i / tile.rows : i % tile.columns;
      visit(row, column, at(tile, row, column));
    }
    sync_block();
  }

  // A warp takes 16 x 32 sums at a time.
  template <class Atom>
  IMBREX_DEVICE static void multiply_on(TileMemory c, TileMemory a, TileMemory b) {
    constexpr int parts = 4;
    const int across = (c.columns + 8 * parts - 1) / (8 * parts), pieces = (c.rows + 15) / 16 * across;
    const auto group = static_cast<int>(lane_number() / 4), step = static_cast<int>(lane_number() % 4);
    for (auto piece = static_cast<int>(warp_number()); piece < pieces; piece += warps) {
      const int top = piece / across * 16, left = piece % across * 8 * parts;
      Accumulator sums[parts] = {};
      for (int k = step; k - step < a.columns; k += 8) {
        const int row = top + group;
        const auto rows = Atom::prepare(Words<4>{{bits_or_zero(a, row, k), bits_or_zero(a, row + 8, k),
                                                  bits_or_zero(a, row, k + 4), bits_or_zero(a, row + 8, k + 4)}});
        IMBREX_UNROLL
        for (int j = 0; j < parts; ++j) {
          const int column = left + 8 * j + group;
          Atom::multiply(sums[j], rows,
                         Atom::prepare(Words<2>{{bits_or_zero(b, k, column), bits_or_zero(b, k + 4, column)}}));
        }
      }
      IMBREX_UNROLL
      for (int i = 0; i < 4 * parts; ++i) {
        const int row = top + static_cast<int>(row_of_sum(i % 4));
        const int column = left + i / 4 * 8 + static_cast<int>(column_of_sum(i % 4));
        if (row < c.rows && column < c.columns)
          write(at(c, row, column), read(at(c, row, column)) + sums[i / 4].at[i % 4]);
      }
    }
  }
};

template <class Body>
struct GridKernel : KernelLimits<program_threads, ampere> {
  Body body;
  GridWork work;
  Program program;

  IMBREX_DEVICE void operator()() const {
    run_program(seeded(body, work.seed), typename Body::Operands{}, work.tiles.at(block_number()),
                Arguments<Program>{program, work.arrays, reinterpret_cast<float*>(shared_memory())});
  }
};

template <class Body>
void grid(const Context& context, const Body& body, const GridWork& work) {
  constexpr Index bytes = tile_floats<Program>(typename Body::Operands{}) * Index{sizeof(float)};
  if (architecture(context) < ampere) throw std::runtime_error("a grid kernel needs sm_80 or later");
  require_room(bytes, SplitAtom::most_shared_bytes, "a GPU");
  launch(context, {work.tiles.count(), program_threads, static_cast<int>(bytes)},
         GridKernel<Body>{{}, body, work, {context.precision != Precision::highest}});
}

}  // namespace imbrex::tile::cuda
