// The CUDA schedules on the simulator, which is told what memory each call may touch.
#pragma once

#include "imbrex/tile/cuda/schedules.cuh"
#include "sim/cuda/lent_memory.h"

namespace imbrex {

template <class Body, class Work, void (*Schedule)(const Context&, const Body&, const Work&)>
void on_lent_memory(const Context& context, const Body& body, const Work& work) {
  Schedule(sim::cuda::LentMemory(context, work).context(), body, work);
}

template <class Epilogues>
struct SimulatedSchedules {
  using Real = tile::cuda::Schedules<Epilogues>;

  template <class Body>
  static constexpr auto map = &on_lent_memory<Body, tile::Work, Real::template map<Body>>;
  template <class Body>
  static constexpr auto rows = &on_lent_memory<Body, tile::Work, Real::template rows<Body>>;
  template <class Body>
  static constexpr auto gemm = &on_lent_memory<Body, tile::GemmWork, Real::template gemm<Body>>;
  template <class Body>
  static constexpr auto attention = &on_lent_memory<Body, tile::AttentionWork, Real::template attention<Body>>;
  template <class Body>
  static constexpr auto attention_backward =
      &on_lent_memory<Body, tile::AttentionBackwardWork, Real::template attention_backward<Body>>;
  template <class Body>
  static constexpr auto grid = &on_lent_memory<Body, tile::GridWork, Real::template grid<Body>>;
};

// For imbrex/kernel.h.
template <class Body>
using SchedulesOf = SimulatedSchedules<List<Body>>;
constexpr bool compiles_for_device = true;

}  // namespace imbrex
