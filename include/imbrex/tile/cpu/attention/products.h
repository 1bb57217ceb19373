// Says what attention's passes need of its matmuls, which exist for floats and for pairs of 16-bit numbers.
#pragma once

#include "imbrex/tile/cpu/attention/head.h"
#include "imbrex/tile/cpu/attention/strip_walk.h"

namespace imbrex::tile::cpu {

// The part of a tile that is computed. No strip of queries has fewer keys than the one before, so under a causal mask
// it follows the diagonal. The rest of the tile holds no values.
struct Staircase {
  Span queries{}, keys{};
  Index heights[tile_queries / width] = {};  // Each strip has this many of the keys.

  Index height(Index lane) const { return heights[lane / width]; }

  // Calls visit(rows, first_lane) for each run of the tile's rows that start at the same lane.
  template <class Visit>
  void for_each_run_of_keys(Visit visit) const {
    for (Index lane = 0, row = 0; lane < queries.count; row = height(lane), lane += width) {
      if (height(lane) > row) visit(Span{row, height(lane) - row}, lane);
    }
  }

  // Calls visit(lanes, height) for each run of queries that have the same keys, if they have any.
  template <class Visit>
  void for_each_run_of_queries(Visit visit) const {
    for (Index first = 0, end = width; first < queries.count; end += width) {
      if (end < queries.count && height(end) == height(first)) continue;
      if (height(first) > 0) visit(Span{first, std::min(end, queries.count) - first}, height(first));
      first = end;
    }
  }
};

// Describes a pass to its products. A forward pass has no `dout`.
struct AttentionPass {
  AttentionPass(const AttentionWork& work, float scale, const View* dout = nullptr)
      : work(work), scale(scale), dout(dout), most_queries(work.scores.rows()), most_keys(work.scores.columns()) {
    if (work.sequences == nullptr) return;
    const auto is_shorter = [](const PackedSequence& a, const PackedSequence& b) {
      return a.tokens.count < b.tokens.count;
    };
    const PackedSequence* end = work.sequences + work.scores.batch() / work.heads;
    most_queries = most_keys = std::max_element(work.sequences, end, is_shorter)->tokens.count;
  }

  bool is_backward() const { return dout != nullptr; }

  const AttentionWork& work;
  float scale;
  const View* dout;
  Index most_queries, most_keys;  // No head has more.
};

class AttentionProducts {
 public:
  // A backward pass also gets each query's dot product of `out` and `dout`, in whole vectors.
  virtual void start_queries(const Head& head, Span queries, float* out_dot_dout) = 0;

  // These fill a tile with the scaled scores, or with the gradients of the weights.
  virtual void compute_scores(const Staircase& part, float* tile, Prefetcher& prefetcher) = 0;
  virtual void compute_weight_gradients(const Staircase& part, float* tile, Prefetcher& prefetcher) = 0;

  // Adds to each query's row the tile's mixture of the values, or in a backward pass of the keys.
  virtual void add_to_queries(const Staircase& part, float* tile, Matrix<float> sums, Prefetcher& prefetcher) = 0;

  // Adds to the rows of the tile's keys. `dkey` still lacks the scale.
  virtual void add_to_keys(const Staircase& part, const float* weights, const float* dscores, Matrix<float> dvalue,
                           Matrix<float> dkey, Prefetcher& prefetcher) = 0;

  virtual void look_ahead_to(Span keys, Prefetcher& prefetcher) const = 0;

 protected:
  ~AttentionProducts() = default;
};

}  // namespace imbrex::tile::cpu
