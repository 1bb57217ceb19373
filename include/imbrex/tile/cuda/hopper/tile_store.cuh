// Takes a warp's accumulators through shared memory to TMA, which stores them while the warp goes on.
#pragma once

#include "imbrex/tile/cuda/hopper/boxes.cuh"

namespace imbrex::tile::cuda {

// 16 rows by 16 columns, as `accumulator_as_a` packs them.
IMBREX_DEVICE void store_fragment(BoxTile tile, unsigned row, unsigned column, Words<4> fragment) {
  store_matrices(tile.at(row + lane_number() % 16, column + lane_number() / 16 * 8), fragment);
}

// A warp's own shared memory, of two boxes. It fills one while TMA reads the other.
class StoreBuffer {
 public:
  static constexpr unsigned rows = 16, bytes = 2 * rows * panel_bytes;

  IMBREX_DEVICE explicit StoreBuffer(char* data) : data_(data) {}

  IMBREX_DEVICE BoxTile next_box() {
    wait<1>();
    offset_ ^= bytes / 2;
    return {data_ + offset_, rows, 1};
  }

  // Also before the block ends, and its shared memory with it.
  IMBREX_DEVICE char* whole() const {
    wait<0>();
    return data_;
  }

  // After the warp's writes. One lane calls store().
  template <class Store>
  IMBREX_DEVICE static void send(Store store) {
    fence_proxy();
    sync_warp();
    if (lane_number() == 0) {
      store();
      commit_stores();
    }
    sync_warp();
  }

 private:
  template <int Pending>
  IMBREX_DEVICE static void wait() {
    if (lane_number() == 0) wait_for_stores<Pending>();
    sync_warp();
  }

  char* data_;
  unsigned offset_ = 0;
};

// A batch of matrices in any format. To TMA, a float is two 16-bit columns.
class TileStore {
 public:
  // Nothing if TMA cannot address them.
  static std::optional<TileStore> of(View view, const Shape& shape, Index rows, Index columns) {
    if (view.column_stride() != 1 || columns % BoxTile::chunk_columns != 0) return {};
    TileStore store;
    store.format_ = view.format;
    if (view.format == Format::float32) {
      for (int axis = 0; axis < column_axis; ++axis) view.strides[axis] *= 2;
      view.format = Format::float16;
      columns *= 2;
    }
    const auto boxes = Boxes::of(view, shape, rows, columns, StoreBuffer::rows);
    if (!boxes) return {};
    store.boxes_ = *boxes;
    return store;
  }

  IMBREX_KERNEL Format format() const { return format_; }
  IMBREX_DEVICE Coordinates coordinates(Place place) const { return boxes_.coordinates(place); }

  // `T` is the type of the format.
  template <class T, unsigned Tiles>
  IMBREX_DEVICE void store(const Accumulator (&sums)[Tiles], Coordinates corner, StoreBuffer& buffer) const {
    constexpr unsigned box_tiles = panel_bytes / sizeof(T) / 8;
    corner.at[0] *= sizeof(T) / 2;
    IMBREX_UNROLL
    for (unsigned first = 0; first < Tiles; first += box_tiles, corner.at[0] += TensorLayout::box_columns) {
      const BoxTile box = buffer.next_box();
      IMBREX_UNROLL
      for (unsigned j = 0; j < box_tiles; j += 2) {
        if constexpr (std::is_same_v<T, float>) {
          write_sums(box, 16 * j, sums[first + j]);
          write_sums(box, 16 * j + 16, sums[first + j + 1]);
        } else {
          store_fragment(box, 0, 8 * j, accumulator_as_a<HalfAtom<T>>(&sums[first + j]));
        }
      }
      StoreBuffer::send([&] { boxes_.store(corner, box); });
    }
  }

  // If the format is `Half`'s, or float32.
  template <class Half, unsigned Tiles>
  IMBREX_DEVICE void store_half_or_float(const Accumulator (&sums)[Tiles], Place corner, StoreBuffer& buffer) const {
    format_ == Format::float32 ? store<float>(sums, coordinates(corner), buffer)
                               : store<Half>(sums, coordinates(corner), buffer);
  }

 private:
  IMBREX_DEVICE static void write_sums(BoxTile box, unsigned column, const Accumulator& sums) {
    IMBREX_UNROLL
    for (int i = 0; i < 4; i += 2) write_pair(box.at(row_of_sum(i), column + 2 * column_of_sum(i)), sums, i);
  }

  Boxes boxes_;
  Format format_ = Format::float32;
};

}  // namespace imbrex::tile::cuda
