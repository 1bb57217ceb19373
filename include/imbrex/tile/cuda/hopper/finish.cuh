// Takes a warpgroup's 64 rows of sums out of its registers, 64 columns at a time.
#pragma once

#include "imbrex/tile/cuda/epilogue.cuh"
#include "imbrex/tile/cuda/hopper/boxes.cuh"

namespace imbrex::tile::cuda {

template <class Epilogue>
class GroupFinish {
 public:
  static constexpr unsigned side = 64, bytes = sizeof(float) * side * side;

  // A 16-bit result with at most a bias leaves by TMA, while the next tile is multiplied.
  explicit GroupFinish(const Epilogue& epilogue) : epilogue_(epilogue) {
    const Shape& shape = epilogue.shape();
    const View& addend = epilogue.addend();
    const bool is_bias = addend.row_stride() == 0 && addend.distinct_matrices(shape) == 1;
    if (epilogue.has_body() || !is_bias || shape.columns() % BoxTile::chunk_columns != 0) return;
    const auto boxes = Boxes::of(epilogue.product(), shape, shape.rows(), shape.columns(), side);
    stores_boxes_ = boxes.has_value();
    out_ = boxes.value_or(Boxes{});
  }

  // `room` is this warpgroup's own `bytes` of shared memory, and `corner` is that of its rows.
  template <unsigned Tiles>
  IMBREX_DEVICE void operator()(Sums (&sums)[Tiles], Place corner, char* room) const {
    static_assert(Tiles / 8 % 2 == 0, "the halves of the room are used in turn");
    if (corner.row >= epilogue_.shape().rows()) return;
    if (stores_boxes_) {
      IMBREX_UNROLL
      for (unsigned part = 0; part < Tiles / 8; ++part) {
        const Place place{corner.entry, corner.row, corner.column + Index{part} * side};
        store_box_of(sums + 8 * Index{part}, place, {room + Index{part % 2} * (bytes / 2), side, 1});
      }
      return;
    }
    const SharedTile<float> tile{room, side, side / SharedTile<float>::panel_columns};
    IMBREX_NO_UNROLL
    for (unsigned part = 0; part < Tiles / 8 && corner.column < epilogue_.shape().columns(); ++part) {
      sync_group();
      spread(sums, tile);
      IMBREX_UNROLL
      for (unsigned j = 8; j < Tiles; ++j) sums[j - 8] = sums[j];  // which also frees registers for the epilogue
      sync_group();
      finish_strips(tile, corner);
      corner.column += side;
    }
  }

  // Before the block ends, and its shared memory with it.
  IMBREX_DEVICE static void drain() {
    if (is_leader()) wait_for_stores<0>();
  }

 private:
  IMBREX_DEVICE static bool is_leader() { return thread_number() % group_threads == 0; }
  IMBREX_DEVICE static void sync_group() { sync_some(1 + thread_number() / group_threads, group_threads); }
  IMBREX_DEVICE static unsigned row_in_group(int i) { return warp_number() % group_warps * 16 + row_of_sum(i); }

  IMBREX_DEVICE float bias(Index column) const {
    const View& addend = epilogue_.addend();
    const bool is_there = addend.data != nullptr && column < epilogue_.shape().columns();
    return is_there ? read_element(addend.data, addend.format, column * addend.column_stride()) : 0.F;
  }

  IMBREX_DEVICE void store_box_of(const Sums* sums, Place place, BoxTile panel) const {
    if (is_leader()) wait_for_stores<1>();
    sync_group();
    IMBREX_UNROLL
    for (unsigned j = 0; j < side / 8; ++j) {
      const unsigned column = 8 * j + column_of_sum(0);
      const float left = bias(place.column + column), right = bias(place.column + column + 1);
      IMBREX_UNROLL
      for (int i = 0; i < 4; i += 2) {
        write(reinterpret_cast<std::uint32_t*>(panel.at(row_in_group(i), column)),
              narrow(epilogue_.product().format, {sums[j].at[i] + left, sums[j].at[i + 1] + right}));
      }
    }
    fence_proxy();
    sync_group();
    if (is_leader()) {
      if (place.column < epilogue_.shape().columns()) out_.store(place, panel);
      commit_stores();
    }
    sync_warp();
  }

  IMBREX_DEVICE static void spread(const Sums* sums, SharedTile<float> tile) {
    IMBREX_UNROLL
    for (unsigned number = 0; number < side / 4; ++number) {
      const unsigned j = number / 2;
      const int i = static_cast<int>(number % 2 * 2);
      write(reinterpret_cast<Words<2>*>(tile.at(row_in_group(i), 8 * j + column_of_sum(i))),
            Words<2>{{to_bits(sums[j].at[i]), to_bits(sums[j].at[i + 1])}});
    }
  }

  IMBREX_DEVICE void finish_strips(SharedTile<float> tile, Place corner) const {
    constexpr unsigned strips = side / strip_width;
    const unsigned thread = thread_number() % group_threads, column = thread % strips * strip_width;
    IMBREX_NO_UNROLL
    for (unsigned row = thread / strips; row < side; row += group_threads / strips) {
      const Place place{corner.entry, corner.row + row, corner.column + column};
      if (epilogue_.holds(place)) epilogue_.finish(place, read_strip(tile, row, column));
    }
    sync_warp();
  }

  Boxes out_;
  Epilogue epilogue_;
  bool stores_boxes_ = false;
};

}  // namespace imbrex::tile::cuda
