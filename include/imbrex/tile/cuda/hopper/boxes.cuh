// A batch of 16-bit matrices that TMA moves to and from tiles.
#pragma once

#include <optional>

#include "imbrex/tile/cuda/hopper/descriptors.cuh"

namespace imbrex::tile::cuda {

class Boxes {
 public:
  // Nothing if TMA cannot address them. `shape` gives only the batch.
  static std::optional<Boxes> of(const View& view, const Shape& shape, Index rows, Index columns, unsigned box_rows) {
    constexpr Index most = (Index{1} << 31) - 1024, longest_stride = Index{1} << 39;
    const bool has_lines = has_aligned_lines(view) && (view.column_stride() == 1 || columns == 1);
    if (view.format == Format::float32 || view.data == nullptr || !has_lines || rows * columns == 0) return {};
    if ((rows > 1 && view.row_stride() == 0) || rows > most || columns > most || shape.batch() > most) return {};

    const auto bytes = [](Index stride) { return static_cast<std::uint64_t>(2 * stride); };
    const std::uint64_t unused = bytes(round_up(columns, BoxTile::chunk_columns));
    TensorLayout layout{view.data,
                        {static_cast<std::uint64_t>(columns), static_cast<std::uint64_t>(rows), 1, 1, 1},
                        {rows > 1 ? bytes(view.row_stride()) : unused, unused, unused, unused},
                        box_rows};
    Boxes boxes;
    int used = 0;
    unsigned inner = 1;
    for (int axis = row_axis - 1; axis >= 0; inner *= shape.sizes[axis--]) {
      if (view.strides[axis] == 0 || shape.sizes[axis] == 1) continue;
      if (used == batch_axes) return {};
      layout.sizes[2 + used] = shape.sizes[axis];
      layout.strides[1 + used] = bytes(view.strides[axis]);
      boxes.axes_[used++] = {inner, static_cast<unsigned>(shape.sizes[axis])};
    }
    for (const std::uint64_t stride : layout.strides) {
      if (stride >= longest_stride) return {};
    }
    boxes.map_ = make_tensor_map(layout);
    return boxes;
  }

  // It takes divisions, so a loop moves the first two along instead.
  IMBREX_DEVICE Coordinates coordinates(Place place) const {
    Coordinates found{{static_cast<int>(place.column), static_cast<int>(place.row)}};
    if (place.entry == 0) return found;
    IMBREX_UNROLL
    for (int i = 0; i < batch_axes; ++i)
      found.at[2 + i] = static_cast<int>(static_cast<unsigned>(place.entry) / axes_[i].first % axes_[i].second);
    return found;
  }

  // One thread calls this to load into the first `blocks` of its cluster. The tile has as many rows as a box.
  IMBREX_DEVICE void load(BoxTile tile, Coordinates from, Barrier* barrier, unsigned blocks = 1) const {
    for (unsigned panel = 0; panel < tile.panels; ++panel, from.at[0] += TensorLayout::box_columns) {
      char* to = tile.at(0, panel * BoxTile::panel_columns);
      blocks == 1 ? load_box(to, map_, from, barrier) : multicast_box(to, map_, from, barrier, (1U << blocks) - 1);
    }
  }

  IMBREX_DEVICE void store(Coordinates to, BoxTile panel) const { store_box(map_, to, panel.data); }

 private:
  static constexpr int batch_axes = TensorLayout::rank - 2;

  TensorMap map_{};
  Pair<unsigned> axes_[batch_axes] = {{1, 1}, {1, 1}, {1, 1}};  // the entries in one step along each, and its size
};

}  // namespace imbrex::tile::cuda
