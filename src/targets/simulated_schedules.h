// The CUDA schedules on the simulator, which is told what memory each call may touch.
#pragma once

#include "imbrex/tile/cuda/schedules.cuh"
#include "sim/cuda/memory_guard.h"

namespace imbrex {

template <class Body, class Work, void (*Schedule)(const Context&, const Body&, const Work&)>
void guarded(const Context& context, const Body& body, const Work& work) {
  Schedule(sim::cuda::MemoryGuard(context, work).context(), body, work);
}

template <class Epilogues>
struct SimulatedSchedules {
  using Real = tile::cuda::Schedules<Epilogues>;

  template <class Body>
  static constexpr auto map = &guarded<Body, tile::Work, Real::template map<Body>>;
  template <class Body>
  static constexpr auto rows = &guarded<Body, tile::Work, Real::template rows<Body>>;
  template <class Body>
  static constexpr auto gemm = &guarded<Body, tile::GemmWork, Real::template gemm<Body>>;
  template <class Body>
  static constexpr auto attention = &guarded<Body, tile::AttentionWork, Real::template attention<Body>>;
  template <class Body>
  static constexpr auto attention_backward =
      &guarded<Body, tile::AttentionBackwardWork, Real::template attention_backward<Body>>;
  template <class Body>
  static constexpr auto grid = &guarded<Body, tile::GridWork, Real::template grid<Body>>;
};

// imbrex/kernel.h compiles a user's kernel with these.
template <class Body>
using SchedulesOf = SimulatedSchedules<List<Body>>;
constexpr bool compiles_for_device = true;

}  // namespace imbrex
