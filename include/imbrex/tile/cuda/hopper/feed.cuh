// The producer's half of a persistent GEMM, on Hopper and on Blackwell. A block takes one tile of C after another, and
// one warp keeps the ring full of their factors, running ahead into the next tile while this one is finished.
#pragma once

#include <algorithm>

#include "imbrex/tile/cuda/factors.cuh"
#include "imbrex/tile/cuda/hopper/boxes.cuh"
#include "imbrex/tile/cuda/hopper/ring.cuh"

namespace imbrex::tile::cuda {

template <unsigned Columns, unsigned Stages>
class Feed {
 public:
  using Stream = Ring<Stages>;
  static constexpr unsigned rows = 128, columns = Columns, stage_depth = BoxTile::panel_columns;
  static constexpr unsigned a_bytes = rows * panel_bytes, stage_bytes = a_bytes + Columns * panel_bytes;
  static constexpr unsigned bytes = Stages * stage_bytes;

  // Nothing if TMA cannot address the factors.
  static std::optional<Feed> of(const Factors& factors, Pair<bool> are_along, const Shape& shape) {
    const auto boxes = [&](const View& view, bool is_along, Index lanes, unsigned tile_lanes) {
      const Shape batch = factors.part_depth > 0 ? Shape{} : shape;
      return is_along ? Boxes::of(view, batch, lanes, factors.depth, tile_lanes)
                      : Boxes::of(view, batch, factors.depth, lanes, stage_depth);
    };
    const auto a = boxes(factors.a, are_along.first, shape.rows(), rows);
    const auto b = boxes(factors.b, are_along.second, shape.columns(), Columns);
    const TileOrder order(shape, rows, Columns);
    const Index tiles = shape.batch() * order.per_matrix();
    if (!a || !b || tiles > std::numeric_limits<int>::max()) return {};
    return Feed(*a, *b, are_along, order, tiles, factors);
  }

  Index blocks(const Context& context) const { return std::min<Index>(tiles_, multiprocessors(context)); }
  IMBREX_KERNEL Pair<bool> are_along() const { return are_along_; }

  // Calls visit(corner, steps) for this block's tiles. A step is one stage.
  template <class Visit>
  IMBREX_DEVICE void for_each_tile(Visit visit) const {
    IMBREX_NO_UNROLL
    for (auto number = static_cast<unsigned>(block_number()); number < tiles_; number += grid_blocks()) {
      const Place corner = order_.corner(number);
      const unsigned left = steps_ - first_step(corner);
      visit(corner, part_steps_ > 0 && part_steps_ < left ? part_steps_ : left);
    }
  }

  IMBREX_DEVICE static Pair<BoxTile> tiles(unsigned stage, Pair<bool> are_along) {
    const auto tile = [](char* data, bool is_along, unsigned lanes) {
      return is_along ? BoxTile{data, lanes, 1} : BoxTile{data, stage_depth, lanes / stage_depth};
    };
    char* data = AlignedShared::tiles(stage * stage_bytes);
    return {tile(data, are_along.first, rows), tile(data + a_bytes, are_along.second, Columns)};
  }

  // For one warp.
  IMBREX_DEVICE void produce(Stream ring) const {
    for_each_tile([&](Place corner, unsigned steps) {
      IMBREX_NO_UNROLL
      for (unsigned step = 0; step < steps; ++step, ring.advance()) {
        ring.wait_until_empty();
        if (lane_number() == 0) load(ring, corner, (first_step(corner) + step) * stage_depth);
        sync_warp();
      }
    });
  }

 private:
  Feed(const Boxes& a, const Boxes& b, Pair<bool> are_along, TileOrder order, Index tiles, const Factors& factors)
      : a_(a),
        b_(b),
        are_along_(are_along),
        order_(order),
        tiles_(tiles),
        steps_(ceil_div(factors.depth, stage_depth)),
        part_steps_(factors.part_depth / stage_depth) {}

  IMBREX_DEVICE unsigned first_step(Place corner) const { return static_cast<unsigned>(corner.entry) * part_steps_; }

  IMBREX_DEVICE void load(const Stream& ring, Place corner, unsigned depth) const {
    const Index entry = part_steps_ > 0 ? 0 : corner.entry;
    const auto [a, b] = tiles(ring.stage(), are_along_);
    arrive_expecting(ring.full(), stage_bytes);
    a_.load(a, are_along_.first ? Place{entry, corner.row, depth} : Place{entry, depth, corner.row}, ring.full());
    b_.load(b, are_along_.second ? Place{entry, corner.column, depth} : Place{entry, depth, corner.column},
            ring.full());
  }

  Boxes a_, b_;
  Pair<bool> are_along_;
  TileOrder order_;
  unsigned tiles_, steps_, part_steps_;
};

}  // namespace imbrex::tile::cuda
