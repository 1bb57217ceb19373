// Runs a score modifier on a tile of attention's scores.
#pragma once

#include "imbrex/tile/cpu/cursor.h"
#include "imbrex/tile/functions.h"

namespace imbrex::tile::cpu {

// A row for each key, and a column for each query.
struct ScoreBlock {
  float *scores, *slopes;  // the second only in a backward pass
  Index stride, head;
  Span queries, keys;
};

struct ScoreFunction {
  void (*run)(const void* body, const ScoreBlock& block) = nullptr;
  const void* body = nullptr;
};

template <bool WithSlopes, class Body>
IMBREX_FLATTEN void modify_scores(const Body body, const ScoreBlock block) {
  for_each_cursor(0, block.queries.count, [&](auto cursor) {
    const Floats query = cast_lanes<float>(cursor.load(Counter{static_cast<std::uint32_t>(block.queries.first), 1}));
    Floats key = static_cast<float>(block.keys.first);
    for (Index at = 0; at < block.keys.count * block.stride; at += block.stride, key = key + 1.F) {
      const Floats score = cursor.load(block.scores + at);
      if constexpr (WithSlopes) {
        const auto modified = body.modify_with_slope(score, block.head, query, key);
        cursor.store(block.scores + at, modified.value);
        cursor.store(block.slopes + at, modified.slope);
      } else {
        cursor.store(block.scores + at, body.modify(score, block.head, query, key));
      }
    }
  });
}

template <bool WithSlopes, class Body>
ScoreFunction score_function([[maybe_unused]] const Body& body) {
  if constexpr (Body::modifies) {
    const auto run = [](const void* erased, const ScoreBlock& block) {
      modify_scores<WithSlopes>(*static_cast<const Body*>(erased), block);
    };
    return {run, &body};
  } else {
    return {};
  }
}

}  // namespace imbrex::tile::cpu
