// The `checked` target: one thread, one element at a time, and every access checked.
#pragma once

#include "imbrex/tile/checked/attention.h"
#include "imbrex/tile/checked/grid.h"
#include "imbrex/tile/context.h"
#include "imbrex/tile/random.h"

namespace imbrex::tile::checked {

struct Schedules {
  template <class Body>
  static void map(const Context& /*context*/, const Body& body, const Work& work) {
    checked::map(seeded(body, work.seed), work);
  }

  template <class Body>
  static void rows(const Context& /*context*/, const Body& body, const Work& work) {
    checked::rows(seeded(body, work.seed), work);
  }

  template <class Body>
  static void gemm(const Context& /*context*/, const Body& body, const GemmWork& work) {
    checked::gemm(seeded(body, work.result.seed), work);
  }

  template <class Body>
  static void attention(const Context& /*context*/, const Body& body, const AttentionWork& work) {
    AttentionSchedule<Body>(seeded(body, work.seed), work).forward();
  }

  template <class Body>
  static void attention_backward(const Context& /*context*/, const Body& body, const AttentionBackwardWork& work) {
    AttentionSchedule<Body>(seeded(body, work.seed), work).backward(work);
  }

  template <class Body>
  static void grid(const Context& /*context*/, const Body& body, const GridWork& work) {
    checked::grid(seeded(body, work.seed), work);
  }
};

}  // namespace imbrex::tile::checked
