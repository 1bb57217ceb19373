// The elements that one thread reads with a 16-byte access, as a lane type.
#pragma once

#include "imbrex/tile/cuda/vocabulary.cuh"

namespace imbrex::tile::cuda {

template <int Count, class Make>
IMBREX_DEVICE auto make_lanes(Make make);

// Friends, so that a scalar converts to either argument.
template <class T, int Count>
struct Lanes {
  T at[Count];

  Lanes() = default;
  IMBREX_DEVICE Lanes(T value) {
    IMBREX_UNROLL
    for (T& lane : at) lane = value;
  }

#define IMBREX_LANES_OPERATOR(Result, symbol)                                   \
  friend IMBREX_DEVICE Lanes<Result, Count> operator symbol(Lanes a, Lanes b) { \
    return make_lanes<Count>([&](int i) { return a.at[i] symbol b.at[i]; });    \
  }
  IMBREX_LANES_OPERATOR(T, +)
  IMBREX_LANES_OPERATOR(T, -)
  IMBREX_LANES_OPERATOR(T, *)
  IMBREX_LANES_OPERATOR(T, /)
  IMBREX_LANES_OPERATOR(T, ^)
  IMBREX_LANES_OPERATOR(T, <<)
  IMBREX_LANES_OPERATOR(T, >>)
  IMBREX_LANES_OPERATOR(T, &)
  IMBREX_LANES_OPERATOR(T, |)
  IMBREX_LANES_OPERATOR(bool, ==)
  IMBREX_LANES_OPERATOR(bool, !=)
  IMBREX_LANES_OPERATOR(bool, <)
  IMBREX_LANES_OPERATOR(bool, <=)
  IMBREX_LANES_OPERATOR(bool, >)
  IMBREX_LANES_OPERATOR(bool, >=)
  IMBREX_LANES_OPERATOR(bool, &&)
  IMBREX_LANES_OPERATOR(bool, ||)
#undef IMBREX_LANES_OPERATOR

#define IMBREX_LANES_FUNCTION(signature, value)             \
  friend IMBREX_DEVICE Lanes signature {                    \
    return make_lanes<Count>([&](int i) { return value; }); \
  }
  IMBREX_LANES_FUNCTION(operator-(Lanes x), -x.at[i])
  IMBREX_LANES_FUNCTION(operator!(Lanes x), !x.at[i])
  IMBREX_LANES_FUNCTION(abs(Lanes x), tile::abs(x.at[i]))
  IMBREX_LANES_FUNCTION(sqrt(Lanes x), tile::sqrt(x.at[i]))
  IMBREX_LANES_FUNCTION(max(Lanes a, Lanes b), tile::max(a.at[i], b.at[i]))
  IMBREX_LANES_FUNCTION(min(Lanes a, Lanes b), tile::min(a.at[i], b.at[i]))
  IMBREX_LANES_FUNCTION(fma(Lanes a, Lanes b, Lanes c), tile::fma(a.at[i], b.at[i], c.at[i]))
#undef IMBREX_LANES_FUNCTION

  using Floats = Lanes<float, Count>;
};

template <int Count, class Make>
IMBREX_DEVICE auto make_lanes(Make make) {
  Lanes<decltype(make(0)), Count> lanes;
  IMBREX_UNROLL
  for (int i = 0; i < Count; ++i) lanes.at[i] = make(i);
  return lanes;
}

using tile::from_bits;
using tile::to_bits;
using tile::where;

template <int Count>
IMBREX_DEVICE Lanes<float, Count> where(Lanes<bool, Count> condition, typename Lanes<bool, Count>::Floats yes,
                                        typename Lanes<bool, Count>::Floats no) {
  return make_lanes<Count>([&](int i) { return where(condition.at[i], yes.at[i], no.at[i]); });
}

template <int Count>
IMBREX_DEVICE Lanes<std::uint32_t, Count> to_bits(Lanes<float, Count> x) {
  return make_lanes<Count>([&](int i) { return to_bits(x.at[i]); });
}

template <int Count>
IMBREX_DEVICE Lanes<float, Count> from_bits(Lanes<std::uint32_t, Count> bits) {
  return make_lanes<Count>([&](int i) { return from_bits(bits.at[i]); });
}

}  // namespace imbrex::tile::cuda
