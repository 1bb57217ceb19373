// The ways to multiply 16 x 8 sums on Tensor Cores, for 32 bytes of K.
//
// An MMA atom `prepare`s each fragment once, and then uses it in several calls of `multiply`.
#pragma once

#include "imbrex/tile/cuda/shared_tile.cuh"

namespace imbrex::tile::cuda {

template <class T>
struct AmpereAtom {
  using Element = T;
  using Copies = AsynchronousCopies;
  static constexpr int oldest = ampere, newest = any_later;
  static constexpr int most_shared_bytes = 99 << 10;  // of sm_86, sm_89 and sm_120, which have the least
  static constexpr unsigned size_k = 32 / sizeof(T);
  static constexpr unsigned warp_columns = 64;  // of a GEMM's sums
};

template <class T>
struct HalfAtom : AmpereAtom<T> {
  template <int Count>
  IMBREX_DEVICE static Words<Count> prepare(Words<Count> fragment) {
    return fragment;
  }

  IMBREX_DEVICE static void multiply(Accumulator& c, Words<4> a, Words<2> b) { mma(T{}, c, a, b); }
};

struct TuringAtom : HalfAtom<Float16> {
  using Copies = SynchronousCopies;
  static constexpr int oldest = turing, newest = turing;
  static constexpr int most_shared_bytes = 64 << 10;

  IMBREX_DEVICE static void multiply(Accumulator& c, Words<4> a, Words<2> b) {
    mma(Float16{}, c, Words<2>{{a.at[0], a.at[1]}}, Words<1>{{b.at[0]}});
    mma(Float16{}, c, Words<2>{{a.at[2], a.at[3]}}, Words<1>{{b.at[1]}});
  }
};

struct Tf32Atom : AmpereAtom<float> {
  // Left to itself, the instruction would cut the last bits off, which shrinks every product.
  template <int Count>
  IMBREX_DEVICE static Words<Count> prepare(Words<Count> fragment) {
    IMBREX_UNROLL
    for (std::uint32_t& word : fragment.at) word = round_to_tf32(from_bits(word));
    return fragment;
  }

  IMBREX_DEVICE static void multiply(Accumulator& c, Words<4> a, Words<2> b) { mma(Tf32{}, c, a, b); }
};

// Full precision from three TF32 products: each number is a head and a tail, and two tails are negligible.
struct SplitAtom : AmpereAtom<float> {
  static constexpr unsigned warp_columns = 32;  // its fragments take twice the registers

  // An infinity goes in the tail, behind a head of 1. As a head it would meet a tail of zero, and give NaN.
  template <int Count>
  IMBREX_DEVICE static Pair<Words<Count>> prepare(Words<Count> fragment) {
    constexpr float largest_tf32 = 0x1.ffcp127F;
    Pair<Words<Count>> parts{};
    IMBREX_UNROLL
    for (int i = 0; i < Count; ++i) {
      const float x = from_bits(fragment.at[i]);
      const std::uint32_t signed_one = (fragment.at[i] & 0x80000000U) | to_bits(1.F);
      parts.first.at[i] = tile::abs(x) < largest_tf32 ? (fragment.at[i] + 0x1000U) & ~0x1fffU : signed_one;
      parts.second.at[i] = to_bits(x - from_bits(parts.first.at[i]));
    }
    return parts;
  }

  // Tensor Cores round their sums towards zero, so the long sum is kept outside them.
  IMBREX_DEVICE static void multiply(Accumulator& c, Pair<Words<4>> a, Pair<Words<2>> b) {
    Accumulator step{};
    mma(Tf32{}, step, a.second, b.first);
    mma(Tf32{}, step, a.first, b.second);
    mma(Tf32{}, step, a.first, b.first);
    IMBREX_UNROLL
    for (int i = 0; i < 4; ++i) c.at[i] += step.at[i];
  }
};

}  // namespace imbrex::tile::cuda
