// The producer of a persistent GEMM, on Hopper and on Blackwell. A block takes one tile of C after another, and one
// warp keeps the pipeline full of their operands, running ahead into the next tile while this one is finished.
#pragma once

#include "imbrex/tile/cuda/hopper/boxes.cuh"
#include "imbrex/tile/cuda/hopper/gemm_plan.cuh"
#include "imbrex/tile/cuda/hopper/pipeline.cuh"

namespace imbrex::tile::cuda {

template <unsigned Columns>
class GemmProducer {
 public:
  static constexpr unsigned a_bytes = tile_rows * panel_bytes, b_bytes = Columns * panel_bytes;
  static constexpr unsigned columns = Columns, bytes = 192 << 10, stages = bytes / (a_bytes + b_bytes);
  using Stages = Pipeline<stages>;

  // Nothing if TMA cannot address the operands.
  static std::optional<GemmProducer> of(const GemmOperands& operands, Pair<bool> are_along, const Shape& shape,
                                        const GemmPlan& plan) {
    const auto boxes = [&](const View& view, bool is_along, Index lanes, unsigned box_lanes) {
      return is_along ? Boxes::of(view, shape, lanes, operands.size_k, box_lanes)
                      : Boxes::of(view, shape, operands.size_k, lanes, stage_k);
    };
    const auto a = boxes(operands.a, are_along.first, shape.rows(), tile_rows);
    const auto b = boxes(operands.b, are_along.second, shape.columns(), Columns / plan.cluster_blocks());
    if (!a || !b || plan.tiles() > std::numeric_limits<int>::max()) return {};
    return GemmProducer(*a, *b, are_along, plan);
  }

  IMBREX_KERNEL const GemmPlan& plan() const { return plan_; }
  IMBREX_KERNEL Pair<bool> are_along() const { return are_along_; }

  IMBREX_DEVICE static Pair<BoxTile> tiles(unsigned stage, Pair<bool> are_along) {
    char* data = AlignedShared::tiles(stage * (a_bytes + b_bytes));
    return {tile(data, are_along.first, tile_rows), tile(data + a_bytes, are_along.second, Columns)};
  }

  // One warp calls this.
  IMBREX_DEVICE void run(Stages pipeline) const {
    const unsigned blocks = plan_.cluster_blocks(), own_columns = Columns / blocks;
    const unsigned own_first = static_cast<unsigned>(block_number()) % blocks * own_columns;
    const unsigned own_offset = own_first * panel_bytes;
    plan_.for_each_tile([&](Place corner, unsigned first_step, unsigned steps) {
      const Index entry = plan_.splits() ? 0 : corner.entry;
      const Coordinates a_start = a_.coordinates({entry, 0, 0}), b_start = b_.coordinates({entry, 0, 0});
      IMBREX_NO_UNROLL
      for (unsigned step = first_step; step < first_step + steps; ++step) {
        pipeline.fill(a_bytes + b_bytes, [&](unsigned stage, Barrier* full) {
          const auto [a, b] = tiles(stage, are_along_);
          a_.load(a, moved(a_start, are_along_.first, corner.row, step), full);
          b_.load(tile(b.data + own_offset, are_along_.second, own_columns),
                  moved(b_start, are_along_.second, corner.column + own_first, step), full, blocks);
        });
      }
    });
    // The block must outlast the other's releases.
    for (unsigned stage = 0; blocks > 1 && stage < stages; ++stage, pipeline.advance()) pipeline.wait_until_empty();
  }

 private:
  GemmProducer(const Boxes& a, const Boxes& b, Pair<bool> are_along, const GemmPlan& plan)
      : a_(a), b_(b), are_along_(are_along), plan_(plan) {}

  IMBREX_DEVICE static BoxTile tile(char* data, bool is_along, unsigned lanes) {  // NOLINT(*-non-const-parameter)
    return is_along ? BoxTile{data, lanes, 1} : BoxTile{data, stage_k, lanes / stage_k};
  }

  IMBREX_DEVICE static Coordinates moved(Coordinates start, bool is_along, Index lane, unsigned step) {
    start.at[0] = static_cast<int>(is_along ? Index{step} * stage_k : lane);
    start.at[1] = static_cast<int>(is_along ? lane : Index{step} * stage_k);
    return start;
  }

  Boxes a_, b_;
  Pair<bool> are_along_;
  GemmPlan plan_;
};

}  // namespace imbrex::tile::cuda
