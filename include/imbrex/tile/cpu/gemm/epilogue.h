// What follows a product, on each part of C as it is finished and still in cache.
#pragma once

#include "imbrex/tile/cpu/gemm/low_rank_update.h"
#include "imbrex/tile/cpu/prefetcher.h"
#include "imbrex/tile/cpu/rows/map.h"

namespace imbrex::tile::cpu {

class Epilogue {
 public:
  // `function` and `update` may be null.
  Epilogue(const TileFunction* function, const Work& result, const LowRankUpdate* update = nullptr)
      : function_(function), result_(result), update_(update) {}

  void operator()(Index entry, Span rows, Span columns) const {
    if (update_ != nullptr)
      add_update(*update_, result_.operands[0].matrix<float>(result_.shape, entry), rows, columns);
    if (function_ == nullptr) return;
    alignas(64) float buffer[max_epilogue_operands * staged_elements];
    const Index band = staged_elements / round_up(std::min(columns.count, staged_elements), width);
    for (Index row = rows.first; row < rows.end(); row += band) {
      for (Index column = columns.first; column < columns.end(); column += staged_elements) {
        TileOperand tile[max_operands];
        for (int i = 0; i < function_->operands; ++i)
          tile[i] = TileOperand::of(result_.operands[i], result_.shape, entry).from(row, column);
        (*function_)(tile, std::min(band, rows.end() - row), std::min(staged_elements, columns.end() - column), buffer);
      }
    }
  }

  // Its operands other than C.
  void look_ahead(Prefetcher& prefetcher, Index entry, Span rows, Span columns) const {
    for (int i = 1; function_ != nullptr && i < function_->operands; ++i) {
      const View& view = result_.operands[i];
      if (view.data != result_.operands[0].data)
        prefetcher.add(view.any_matrix(result_.shape, entry).from(rows.first, columns.first), rows.count,
                       columns.count);
    }
  }

 private:
  const TileFunction* function_;
  const Work& result_;
  const LowRankUpdate* update_;
};

}  // namespace imbrex::tile::cpu
