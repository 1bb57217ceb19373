// Takes a warp's part of a product out of its registers. That is 16 rows of each of some slabs, which are 64 rows
// apart.
#pragma once

#include "imbrex/tile/cuda/epilogue.cuh"
#include "imbrex/tile/cuda/hopper/tile_store.cuh"

namespace imbrex::tile::cuda {

constexpr unsigned slab_rows = 64;

template <class Epilogue>
class WarpEpilogue {
 public:
  static constexpr unsigned part_columns = 64, part_tiles = part_columns / 8;

  explicit WarpEpilogue(const Epilogue& epilogue) : epilogue_(epilogue) {
    if (!suits_tma(epilogue)) return;
    const Shape& shape = epilogue.shape();
    const auto store = TileStore::of(epilogue.product(), shape, shape.rows(), shape.columns());
    uses_tma_ = store.has_value();
    out_ = store.value_or(TileStore{});
  }

  // A result with at most a 16-bit bias leaves by TMA. Any other is finished in strips.
  static bool suits_tma(const Epilogue& epilogue) {
    const View& bias = epilogue.bias_or_c();
    const bool is_row = bias.row_stride() == 0 && bias.column_stride() == 1 && is_aligned(bias.data) &&
                        bias.distinct_matrices(epilogue.shape()) == 1;
    const bool is_half = bias.format == epilogue.product().format && bias.format != Format::float32;
    return !epilogue.has_body() && (bias.data == nullptr || (is_row && is_half));
  }

  // Before the main loop, which hides the wait. A lane holds two columns of each part.
  template <unsigned Columns>
  IMBREX_DEVICE auto load_bias(Index first_column) const {
    const auto* pairs = static_cast<const std::uint32_t*>(epilogue_.bias_or_c().data);
    return make_lanes<Columns / part_columns>([&](int part) {
      const Index column = first_column + (part * part_columns + 2 * lane_number());
      return uses_tma_ && pairs != nullptr && column < epilogue_.shape().columns() ? read(pairs + column / 2) : 0;
    });
  }

  template <unsigned Slabs, unsigned Tiles, class Bias>
  IMBREX_DEVICE void operator()(Accumulator (&sums)[Slabs][Tiles], Bias bias, Place corner, StoreBuffer& buffer) const {
    if (!uses_tma_) return finish_in_strips(sums, corner, buffer);
    const Coordinates first = out_.coordinates(corner);
    if (out_.format() == Format::float32) return store<float>(sums, bias, first, buffer);
    out_.format() == Format::bfloat16 ? store<BFloat16>(sums, bias, first, buffer)
                                      : store<Float16>(sums, bias, first, buffer);
  }

 private:
  template <class T, unsigned Slabs, unsigned Tiles, class Bias>
  IMBREX_DEVICE void store(Accumulator (&sums)[Slabs][Tiles], Bias bias, Coordinates corner,
                           StoreBuffer& buffer) const {
    if constexpr (!std::is_same_v<T, float>) {
      if (epilogue_.bias_or_c().data != nullptr) add_bias<T>(sums, bias);
    }
    IMBREX_UNROLL
    for (unsigned slab = 0; slab < Slabs; ++slab, corner.at[1] += slab_rows) out_.store<T>(sums[slab], corner, buffer);
  }

  template <class T, unsigned Slabs, unsigned Tiles, class Bias>
  IMBREX_DEVICE static void add_bias(Accumulator (&sums)[Slabs][Tiles], Bias bias) {
    IMBREX_UNROLL
    for (unsigned j = 0; j < Tiles; ++j) {
      const auto pair = widen_pair<T>(shuffle(bias.at[j / part_tiles], j % part_tiles * 4 + lane_number() % 4));
      IMBREX_UNROLL
      for (unsigned i = 0; i < 4 * Slabs; ++i) sums[i / 4][j].at[i % 4] += i % 2 == 0 ? pair.first : pair.second;
    }
  }

  // One copy of the epilogue takes each part in turn, and the rest move up, which also frees registers for it.
  template <unsigned Slabs, unsigned Tiles>
  IMBREX_DEVICE void finish_in_strips(Accumulator (&sums)[Slabs][Tiles], Place corner,
                                      const StoreBuffer& buffer) const {
    constexpr unsigned across = Tiles / part_tiles;
    const SharedTile<float> tile{buffer.whole(), StoreBuffer::rows, part_columns / SharedTile<float>::panel_columns};
    IMBREX_NO_UNROLL
    for (unsigned part = 0; part < Slabs * across; ++part) {
      IMBREX_UNROLL
      for (unsigned number = 0; number < 2 * part_tiles; ++number) {
        const int i = static_cast<int>(number % 2 * 2);
        write_pair(tile.at(row_of_sum(i), number / 2 * 8 + column_of_sum(i)), sums[0][number / 2], i);
      }
      IMBREX_UNROLL
      for (unsigned to = 0, from = part_tiles; from < Slabs * Tiles; ++to, ++from)
        sums[to / Tiles][to % Tiles] = sums[from / Tiles][from % Tiles];
      sync_warp();
      finish_part(tile, {corner.entry, corner.row + Index{part / across} * slab_rows,
                         corner.column + Index{part % across} * part_columns});
      sync_warp();
    }
  }

  IMBREX_DEVICE void finish_part(SharedTile<float> tile, Place corner) const {
    constexpr unsigned strips = part_columns / strip_width;
    const unsigned column = lane_number() % strips * strip_width;
    IMBREX_NO_UNROLL
    for (unsigned row = lane_number() / strips; row < tile.rows; row += warp_width / strips) {
      const Place place{corner.entry, corner.row + row, corner.column + column};
      if (epilogue_.holds(place)) epilogue_.finish(place, read_strip(tile, row, column));
    }
  }

  TileStore out_;
  Epilogue epilogue_;
  bool uses_tma_ = false;
};

}  // namespace imbrex::tile::cuda
