// The CPU target.
#pragma once

#include "imbrex/tile/cpu/grid.h"
#include "imbrex/tile/random.h"

namespace imbrex::tile::cpu {

// A user's kernel is compiled without `WithMixed`, in half the time, and has its bfloat16 operands staged.
template <const Drivers& (*Find)(), bool WithMixed = false>
struct Schedules {
  template <class Body>
  static void map(const Context& context, const Body& body, const Work& work) {
    Find().map(context, tile_function<WithMixed>(seeded(body, work.seed), typename Body::Operands{}), work);
  }

  template <class Body>
  static void rows(const Context& context, const Body& body, const Work& work) {
    Find().rows(context, chunk_function<WithMixed>(seeded(body, work.seed), typename Body::Operands{}), work);
  }

  template <class Body>
  static void gemm(const Context& context, [[maybe_unused]] const Body& body, const GemmWork& work) {
    if constexpr (Body::Operands::size == 0) {
      Find().gemm(context, nullptr, work);
    } else {
      const Body ready = seeded(body, work.result.seed);
      const TileFunction function = tile_function<WithMixed>(ready, typename Body::Operands{});
      Find().gemm(context, &function, work);
    }
  }

  template <class Body>
  static void attention(const Context& context, const Body& body, const AttentionWork& work) {
    const typename Body::Plain plain = seeded(body, work.seed);
    Find().attention(context, &plain, score_function<false>(body), work);
  }

  template <class Body>
  static void attention_backward(const Context& context, const Body& body, const AttentionBackwardWork& work) {
    const typename Body::Plain plain = seeded(body, work.seed);
    Find().attention_backward(context, &plain, score_function<true>(body), work);
  }

  template <class Body>
  static void grid(const Context& context, const Body& body, const GridWork& work) {
    cpu::grid(context, Find(), seeded(body, work.seed), work);
  }
};

}  // namespace imbrex::tile::cpu
