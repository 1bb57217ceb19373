// Scales one head's products, and applies its masks.
#pragma once

#include "imbrex/tile/cuda/fragments.cuh"

namespace imbrex::tile::cuda {

// What the mask tensor adds to a score. Beyond the ends, it repeats its last row and column.
template <class Body>
IMBREX_DEVICE float mask_bias(const View& mask, MaskKind kind, const Shape& scores, Index start, Index query,
                              Index key) {
  const auto inside = [](Index index, Index size) { return index < size ? index : size - 1; };
  const Index offset =
      start + inside(query, scores.rows()) * mask.row_stride() + inside(key, scores.columns()) * mask.column_stride();
  if (kind == MaskKind::additive) return read_element(mask.data, mask.format, offset);
  return Body::bias_of_flags(static_cast<float>(read(static_cast<const std::uint8_t*>(mask.data) + offset)));
}

// A warp's scores start at a corner, which is a query and a key. Their rows are queries, unless they are `Transposed`.
template <class Body, bool Transposed>
class ScoreRule {
 public:
  IMBREX_DEVICE ScoreRule(const Body& body, const AttentionWork& work, Index head)
      : body_(body), work_(work), head_(head) {}

  // A backward pass also wants a modifier's `slopes`.
  template <unsigned Tiles, class Slopes = std::nullptr_t>
  IMBREX_DEVICE void apply(Accumulator (&scores)[Tiles], Pair<Index> corner, Slopes slopes = {}) const {
    scale<Tiles>(scores, corner, slopes);
    if (work_.mask_kind != MaskKind::none) {
      const Index start = offsets_of<1>(work_.scores, &work_.mask, {head_, 0, 0}).at[0];
      for_each_score<Tiles>(corner, [&](unsigned j, int i, Index query, Index key) {
        scores[j].at[i] += mask_bias<Body>(work_.mask, work_.mask_kind, work_.scores, start, query, key);
      });
    }
    hide<Tiles>(scores, corner);
  }

  template <unsigned Tiles, class Slopes>
  IMBREX_DEVICE void scale(Accumulator* scores, Pair<Index> corner, [[maybe_unused]] Slopes slopes) const {
    [[maybe_unused]] const Index head = Body::modifies ? head_ % work_.heads : 0;
    for_each_score<Tiles>(corner, [&](unsigned j, int i, [[maybe_unused]] Index query, [[maybe_unused]] Index key) {
      float& score = scores[j].at[i];
      score *= body_.scale;
      if constexpr (Body::modifies && std::is_pointer_v<Slopes>) {
        const auto modified = body_.modify_with_slope(score, head, static_cast<float>(query), static_cast<float>(key));
        score = modified.value;
        slopes[j].at[i] = modified.slope;
      } else if constexpr (Body::modifies) {
        score = body_.modify(score, head, static_cast<float>(query), static_cast<float>(key));
      }
    });
  }

  // Keys beyond the end or in the future. A transposed tile also loses the queries beyond the end.
  template <unsigned Tiles>
  IMBREX_DEVICE void hide(Accumulator* scores, Pair<Index> corner) const {
    const Index queries = work_.scores.rows(), keys = work_.scores.columns();
    const bool is_inside = !Transposed || corner.first + 8 * Index{Tiles} <= queries;
    if (is_inside && corner.second + (Transposed ? 16 : 8 * Tiles) <= body_.visible_keys(corner.first + 1, keys))
      return;
    IMBREX_UNROLL
    for (int row = 0; row < 4; row += 2) {
      const auto [begin, end] = visible_columns(corner, row);
      IMBREX_UNROLL
      for (int number = 0; number < static_cast<int>(2 * Tiles); ++number) {
        const int column = number / 2 * 8 + number % 2;
        if (column < begin || column >= end) scores[number / 2].at[row + number % 2] = -infinity;
      }
    }
  }

 private:
  IMBREX_DEVICE static int in_tile(Index column) {
    return static_cast<int>(column < 0 ? 0 : column < 256 ? column : 256);
  }

  // Returns the columns that one of a thread's rows can see, counted from its first column.
  IMBREX_DEVICE Pair<int> visible_columns(Pair<Index> corner, int row) const {
    const Index keys = work_.scores.columns();
    if constexpr (Transposed) {
      const Index key = corner.second + row_of_sum(row), start = corner.first + column_of_sum(0);
      return {body_.causal ? in_tile(key - start) : 0, key < keys ? in_tile(work_.scores.rows() - start) : 0};
    } else {
      const Index query = corner.first + row_of_sum(row), start = corner.second + column_of_sum(0);
      return {0, in_tile(body_.visible_keys(query + 1, keys) - start)};
    }
  }

  template <unsigned Tiles, class Visit>
  IMBREX_DEVICE static void for_each_score(Pair<Index> corner, Visit visit) {
    IMBREX_UNROLL
    for (unsigned j = 0; j < Tiles; ++j) {
      IMBREX_UNROLL
      for (int i = 0; i < 4; ++i) {
        const unsigned row = row_of_sum(i), column = 8 * j + column_of_sum(i);
        visit(j, i, corner.first + (Transposed ? column : row), corner.second + (Transposed ? row : column));
      }
    }
  }

  const Body& body_;
  const AttentionWork& work_;
  Index head_;
};

}  // namespace imbrex::tile::cuda
