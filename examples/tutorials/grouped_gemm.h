// A `grid` kernel is a free-form program. It declares its tiles, and says how many copies of it to run.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

// The rows of x from starts(g) up to starts(g + 1) meet weights[g], as in a mixture of experts.
template <int M, int N, int K>
struct GroupedGemm : Grid<In<float>, In<float>, In<Index>, Out<float>, Tile<M, K>, Tile<K, N>, Tile<M, N>> {
  Tiles tiles(auto x, auto weights, auto starts, auto y) const {
    require(weights.rank() == 3 && weights.size(0) + 1 == starts.columns(), "there must be a matrix for each group");
    require(x.columns() == weights.rows() && y.rows() == x.rows() && y.columns() == weights.columns(),
            "x, weights and y must have the sizes of a product");
    return {ceil_div(y.columns(), N), weights.size(0)};
  }

  IMBREX_KERNEL void operator()(Tiles at, auto x, auto weights, auto starts, auto y, auto a, auto b, auto sum) const {
    const Index column = at.x * N, group = at.y, end = starts(group + 1);
    for (Index row = starts(group); row < end; row += M) {
      store(sum = 0.F);
      for (Index k = 0; k < x.columns(); k += K) {
        load(a, x.at(row, k).masked());
        load(b, weights[group].at(k, column).masked());
        dot(sum, a, b);
      }
      store(y.at(row, column).masked().masked(end - row, N), sum);
    }
  }
};
