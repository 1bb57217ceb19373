// A block's 128 x 128 part of a product. Its warps hold the sums, and tiles of the operands pass through a pipeline in
// shared memory, whose later stages are on their way while the first is multiplied.
#pragma once

#include "imbrex/tile/cuda/epilogue.cuh"
#include "imbrex/tile/cuda/gemm_operands.cuh"
#include "imbrex/tile/cuda/volta/warp_mma.cuh"

namespace imbrex::tile::cuda {

constexpr unsigned block_side = 128, warp_rows = 64;

template <class Atom>
constexpr unsigned gemm_threads = block_side / warp_rows * (block_side / Atom::warp_columns) * warp_width;

// A block's rows of A or its columns of B.
template <class Atom, Lines How>
struct OperandTiles {
  using Tile = SharedTile<typename Atom::Element>;
  static constexpr bool along = How == Lines::k_major;
  static constexpr unsigned stage_k = Tile::panel_columns;

  AnyMatrix matrix;
  Index lanes;

  IMBREX_DEVICE OperandTiles(const Shape& shape, const View& view, Index entry, Index first, Index end)
      : matrix(entered(shape, view, {entry, along ? first : 0, along ? 0 : first})), lanes(end - first) {}

  IMBREX_DEVICE static Tile tile(char* data) {  // NOLINT(readability-non-const-parameter): a tile is written
    return along ? Tile{data, block_side, 1} : Tile{data, stage_k, block_side / stage_k};
  }

  IMBREX_DEVICE void fetch_into(char* data, Index first, Index size_k) const {
    AnyMatrix from = matrix;
    from.data = static_cast<typename Atom::Element*>(from.data) + first * (along ? 1 : from.row_stride);
    fetch<typename Atom::Copies>(tile(data), from, along ? lanes : size_k - first, along ? size_k - first : lanes,
                                 gemm_threads<Atom>);
  }

  // Sums the lane with this thread's number. Threads that would meet in a bank take K in different orders.
  IMBREX_DEVICE static float sum(char* data) {
    const unsigned lane = thread_number(), turn = lane / 8 % 4 * (Tile::chunk_columns / 4);
    float total = 0;
    IMBREX_NO_UNROLL
    for (unsigned k = 0; k < stage_k; k += 4) {
      IMBREX_UNROLL
      for (unsigned i = k; i < k + 4; ++i)
        total += along ? tile(data).element(lane, i ^ turn) : tile(data).element(i, lane);
    }
    return total;
  }
};

template <class Atom, Lines HowA, Lines HowB, class Epilogue>
struct GemmKernel : KernelLimits<gemm_threads<Atom>, Atom::oldest, Atom::newest> {
  using A = OperandTiles<Atom, HowA>;
  using B = OperandTiles<Atom, HowB>;
  using Mma = WarpMma<Atom, HowA, HowB>;
  using WarpAccumulators = Accumulator[warp_rows / 16][Atom::warp_columns / 8];
  static constexpr unsigned warps_across = block_side / Atom::warp_columns, pairs_across = Atom::warp_columns / 16;
  static constexpr unsigned tile_bytes = block_side * panel_bytes, stage_bytes = 2 * tile_bytes;
  static constexpr unsigned stages = Atom::most_shared_bytes / stage_bytes;

  GemmOperands operands;
  Epilogue epilogue;

  Grid grid() const {
    const Shape& shape = epilogue.shape();
    return {shape.batch() * ceil_div(shape.rows(), block_side) * ceil_div(shape.columns(), block_side),
            gemm_threads<Atom>, stages * stage_bytes};
  }

  IMBREX_DEVICE void operator()() const {
    const Shape& shape = epilogue.shape();
    const Place corner = TileOrder(shape, block_side, block_side).corner(block_number());
    const A a(shape, operands.a, corner.entry, corner.row, shape.rows());
    const B b(shape, operands.b, corner.entry, corner.column, shape.columns());
    const Index left = operands.size_k - corner.entry * operands.part_k;
    const Index size_k = operands.part_k > 0 && operands.part_k < left ? operands.part_k : left;
    const bool sums_bias = operands.bias_gradient != nullptr && thread_number() < block_side &&
                           (operands.sums_b ? corner.row : corner.column) == 0;
    const bool is_inside = warp_row() < a.lanes && warp_column() < b.lanes;

    const auto start_fetch = [&](unsigned stage, Index first) {
      if (first < size_k) {
        a.fetch_into(tiles_of(stage), first, size_k);
        b.fetch_into(tiles_of(stage) + tile_bytes, first, size_k);
      }
      Atom::Copies::commit();
    };
    IMBREX_NO_UNROLL
    for (unsigned stage = 0; stage + 1 < stages; ++stage) start_fetch(stage, stage * A::stage_k);

    WarpAccumulators sums = {};
    float bias_sum = 0;
    unsigned stage = 0, spent = stages - 1;
    IMBREX_NO_UNROLL
    for (Index first = 0; first < size_k; first += A::stage_k) {
      Atom::Copies::template wait<stages - 2>();
      sync_block();  // now every thread's copies have landed, and no warp still reads the spent stage
      start_fetch(spent, first + (stages - 1) * A::stage_k);
      char* tiles = tiles_of(stage);
      if (is_inside) multiply_stage(sums, A::tile(tiles), B::tile(tiles + tile_bytes));
      if (sums_bias) bias_sum += operands.sums_b ? B::sum(tiles + tile_bytes) : A::sum(tiles);
      spent = stage;
      stage = stage + 1 == stages ? 0 : stage + 1;
    }

    const Index lanes = operands.sums_b ? shape.columns() : shape.rows();
    const Index lane = (operands.sums_b ? corner.column : corner.row) + thread_number();
    if (sums_bias && lane < lanes) write(operands.bias_gradient + corner.entry * lanes + lane, bias_sum);
    finish(sums, corner);
  }

  IMBREX_DEVICE static char* tiles_of(unsigned stage) {
    const unsigned offset = stage * stage_bytes;
    return shared_memory() + offset;
  }

  IMBREX_DEVICE static unsigned warp_row() { return warp_number() / warps_across * warp_rows; }
  IMBREX_DEVICE static unsigned warp_column() { return warp_number() % warps_across * Atom::warp_columns; }

  IMBREX_DEVICE static void multiply_step(WarpAccumulators& sums, typename A::Tile a, typename B::Tile b, unsigned k) {
    decltype(Mma::b(b, 0, 0)) columns[pairs_across];
    IMBREX_UNROLL
    for (unsigned j = 0; j < pairs_across; ++j) columns[j] = Mma::b(b, warp_column() + 16 * j, k);
    IMBREX_UNROLL
    for (unsigned i = 0; i < warp_rows / 16; ++i) {
      const auto rows = Mma::a(a, warp_row() + 16 * i, k);
      IMBREX_UNROLL
      for (std::size_t j = 0; j < pairs_across; ++j) Mma::multiply(&sums[i][2 * j], rows, columns[j]);
    }
  }

  // Unrolled, one step's loads overlap the last one's products. Floats and Volta leave no registers for that.
  IMBREX_DEVICE static void multiply_stage(WarpAccumulators& sums, typename A::Tile a, typename B::Tile b) {
    if constexpr (sizeof(typename Atom::Element) == 2 && Atom::oldest > volta) {
      IMBREX_UNROLL
      for (unsigned k = 0; k < A::stage_k; k += Atom::size_k) multiply_step(sums, a, b, k);
    } else {
      IMBREX_NO_UNROLL
      for (unsigned k = 0; k < A::stage_k; k += Atom::size_k) multiply_step(sums, a, b, k);
    }
  }

  // The sums pass through shared memory, to reach the epilogue in strips.
  IMBREX_DEVICE void finish(const WarpAccumulators& sums, Place corner) const {
    const SharedTile<float> tile{shared_memory(), block_side, block_side / SharedTile<float>::panel_columns};
    sync_block();
    IMBREX_UNROLL
    for (unsigned number = 0; number < sizeof(WarpAccumulators) / sizeof(Words<2>); ++number) {
      const unsigned i = number / 2 / (2 * pairs_across), j = number / 2 % (2 * pairs_across);
      const int first = static_cast<int>(number % 2 * 2);
      const unsigned row = warp_row() + 16 * i + Mma::row(j % 2, first);
      write_pair(tile.at(row, warp_column() + j / 2 * 16 + Mma::column(j % 2, first)), sums[i][j], first);
    }
    sync_block();
    constexpr unsigned strips = block_side / strip_width;
    const unsigned column = thread_number() % strips * strip_width;
    IMBREX_NO_UNROLL
    for (unsigned row = thread_number() / strips; row < block_side; row += gemm_threads<Atom> / strips) {
      const Place place{corner.entry, corner.row + row, corner.column + column};
      if (!epilogue.holds(place)) break;
      epilogue(place, read_strip(tile, row, column));
    }
  }
};

}  // namespace imbrex::tile::cuda
