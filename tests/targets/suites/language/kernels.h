// Each of these has a member that chooses what it does, so that one compilation serves many tests.
#pragma once

#include <imbrex/language.h>

using namespace imbrex::language;

struct Functions : Map<In<float>, In<float>, Out<float>> {
  int which;

  IMBREX_KERNEL void operator()(auto x, auto other, auto& y) const {
    switch (which) {
      case 0: y = log(x); break;
      case 1: y = tanh(x); break;
      case 2: y = erf(x); break;
      case 3: y = sigmoid(x); break;
      case 4: y = rsqrt(x); break;
      case 5: y = floor(x); break;
      case 6: y = sin(x); break;
      case 7: y = cos(x); break;
      case 8: y = pow(abs(x), other); break;
      case 9: y = clamp(x, -1.F, other); break;
      case 10: y = cast<BFloat16>(x); break;
      case 11: y = cast<Float16>(x); break;
      case 12: y = cast<float>(cast<std::uint32_t>(abs(x))); break;
      case 13: y = cast<float>((x <= other && x != 0.F) || !(x >= -3.F)); break;
      case 14: y = log1p(x); break;
      case 15: y = expm1(x); break;
      default:
        y = x;
        y += other;
        y *= 2.F;
    }
  }
};

struct Noise : Map<Position, Out<float>, Out<float>>, Draws {
  IMBREX_KERNEL void operator()(auto position, auto& uniform, auto& normal) const {
    uniform = random.uniform(position);
    normal = random.normal(position);
  }
};

struct NoisyGate : Map<In<float>, Out<float>, Position, In<float>, Out<float>>, Draws {
  float spread = 1;

  IMBREX_KERNEL void operator()(auto x, auto& gated, auto position, auto gate, auto& soft) const {
    gated = x * sigmoid(gate) * (random.uniform(position) * spread);
    soft = max(x, 0.F) + log1p(exp(-abs(x)));
  }
};

struct Decay : Map<In<float>, InOut<float>> {
  IMBREX_KERNEL void operator()(auto rate, auto& x) const { x *= rate; }
};

struct RowTour : Rows<In<float>, In<float>, Out<float>, Out<float>, Out<float>, PerRowOut<Index>, PerRowOut<float>,
                      ColumnSum<float>> {
  IMBREX_KERNEL void operator()(auto x, auto order, auto running, auto gathered, auto mixed, Index& top, float& least,
                                auto totals) const {
    cumsum(running, x * 2);
    store(gathered = gather(x, cast<std::uint32_t>(order)),
          mixed = where((columns_of(x) & 1U) == 0U && x > 0.F, log(x), -tanh(x) / 3.0), totals += abs(x));
    top = row_argmax(x);
    least = row_min(x);
  }
};

struct Lookup : Rows<PerRow<Index>, Table<float>, Out<float>> {
  IMBREX_KERNEL void operator()(Index index, auto table, auto y) const { store(y = table[index]); }
};

struct NoisyProduct : Epilogue<Position, Out<float>, Out<float>>, Draws {
  float offset;

  IMBREX_KERNEL void operator()(auto product, auto position, auto& noise, auto& y) const {
    noise = random.uniform(position);
    y = product + offset;
  }
};

struct SoftCap : Scores {
  float cap;

  IMBREX_KERNEL auto operator()(auto score, Index head, auto query, auto key) const {
    return tanh(score / cap) * cap + sqrt(abs(query - key)) * (0.1F * static_cast<float>(head));
  }
};

// Attention written out as a program, which needs reductions, broadcasting and a transposed load.
template <int M = 16, int N = 24, int D = 20>
struct Flash : Grid<In<float>, In<float>, In<float>, Out<float>, Tile<M, D>, Tile<D, N>, Tile<N, D>, Tile<M, N>,
                    Tile<M, D>, Tile<M, 1>, Tile<M, 1>, Tile<M, 1>> {
  Tiles tiles(auto query, auto /*key*/, auto /*value*/, auto /*out*/) const {
    require(query.columns() <= D, "the heads are too wide");
    return {ceil_div(query.rows(), M), query.size(0)};
  }

  IMBREX_KERNEL void operator()(Tiles at, auto query, auto key, auto value, auto out, auto q, auto k, auto v,
                                auto scores, auto mixed, auto top, auto next, auto sum) const {
    load(q, query[at.y].at(at.x * M, 0).masked());
    store(top = -infinity, sum = 0.F);
    store(mixed = 0.F);
    for (Index first = 0; first < key.rows(); first += N) {
      load(k, key[at.y].at(first, 0).masked().transposed());
      load(v, value[at.y].at(first, 0).masked());
      store(scores = where(columns_of(scores) < static_cast<std::uint32_t>(key.rows() - first), 0.F, -infinity));
      dot(scores, q, k);
      store(next = max(top, row_max(scores)));
      store(scores = exp(scores - next));
      store(mixed = mixed * exp(top - next));
      store(sum = sum * exp(top - next) + row_sum(scores), top = next);
      dot(mixed, scores, v);
    }
    store(mixed = mixed / sum);
    store(out[at.y].at(at.x * M, 0).masked(), mixed);
  }
};

struct TileTour : Grid<In<float>, Out<float>, Tile<5, 37>, Tile<5, 37>, Tile<1, 37>, Tile<5, 1>> {
  static Tiles tiles(auto /*x*/, auto /*y*/) { return {}; }

  IMBREX_KERNEL void operator()(Tiles /*at*/, auto x, auto y, auto tile, auto result, auto row, auto column) const {
    load(tile, x.strided(0, x.stride(0), x.stride(1)));
    cumsum(result, tile);
    store(y[0].at(0, 0), result);
    store(result = gather(tile, 36U - columns_of(tile)) + cast<float>(rows_of(tile)) + x(1, 2));
    store(y[1].at(0, 0), result);
    store(row = 0.F);
    add_rows(row, tile - row_mean(tile));
    store(column = row_argmax(tile));
    store(result = row + column);
    store(y[2].at(0, 0), result);
  }
};
