#pragma once

#include "imbrex/tile/cuda/fragments.cuh"

namespace imbrex::tile::cuda {

// Scales one head's products, and applies its masks.
template <class Body>
class ScoreRule {
 public:
  IMBREX_DEVICE ScoreRule(const Body& body, const AttentionWork& work, Index head)
      : body_(body),
        work_(work),
        head_(Body::modifies ? head % work.heads : 0),
        mask_offset_(offsets_of<1>(work.scores, &work.mask, {head, 0, 0}).at[0]) {}

  // `scores` start at `corner`, which is a query and a key. Their rows are queries, unless they are `Transposed`.
  // A backward pass also wants a modifier's `slopes`.
  template <bool Transposed, unsigned Tiles, class Slopes = std::nullptr_t>
  IMBREX_DEVICE void apply(Sums (&scores)[Tiles], Pair<Index> corner, [[maybe_unused]] Slopes slopes = {}) const {
    const Index queries_end = corner.first + (Transposed ? 8 * Tiles : 16);
    const Index keys_end = corner.second + (Transposed ? 16 : 8 * Tiles);
    const bool is_plain = work_.mask_kind == MaskKind::none && queries_end <= work_.scores.rows() &&
                          keys_end <= body_.visible_keys(corner.first + 1, work_.scores.columns());
    IMBREX_UNROLL
    for (Sums& sums : scores) {
      IMBREX_UNROLL
      for (float& score : sums.at) score *= body_.scale;
    }
    if constexpr (Body::modifies) {
      for_each_score<Transposed, Tiles>(corner, [&](unsigned j, int i, Index query, Index key) {
        float& score = scores[j].at[i];
        if constexpr (std::is_pointer_v<Slopes>) {
          const auto modified =
              body_.modify_with_slope(score, head_, static_cast<float>(query), static_cast<float>(key));
          score = modified.value;
          slopes[j].at[i] = modified.slope;
        } else {
          score = body_.modify(score, head_, static_cast<float>(query), static_cast<float>(key));
        }
      });
    }
    if (is_plain) return;
    for_each_score<Transposed, Tiles>(corner, [&](unsigned j, int i, Index query, Index key) {
      scores[j].at[i] = masked(scores[j].at[i], query, key);
    });
  }

 private:
  template <bool Transposed, unsigned Tiles, class Visit>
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

  IMBREX_DEVICE float masked(float score, Index query, Index key) const {
    if (query >= work_.scores.rows() || key >= body_.visible_keys(query + 1, work_.scores.columns())) return -infinity;
    if (work_.mask_kind == MaskKind::none) return score;
    const View& mask = work_.mask;
    const Index offset = mask_offset_ + query * mask.row_stride() + key * mask.column_stride();
    if (work_.mask_kind == MaskKind::additive) return score + read_element(mask.data, mask.format, offset);
    return score + Body::bias_of_flags(static_cast<float>(read(static_cast<const std::uint8_t*>(mask.data) + offset)));
  }

  const Body& body_;
  const AttentionWork& work_;
  Index head_, mask_offset_;
};

}  // namespace imbrex::tile::cuda
