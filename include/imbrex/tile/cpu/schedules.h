// The CPU target.
#pragma once

#include "imbrex/tile/cpu/attention_backward.h"
#include "imbrex/tile/cpu/gemm.h"
#include "imbrex/tile/cpu/map.h"
#include "imbrex/tile/cpu/peak.h"
#include "imbrex/tile/cpu/rows.h"
#include "imbrex/tile/random.h"

namespace imbrex::tile::cpu {

template <auto Schedule, class Body, class Work>
void with_seed(const Context& context, const Body& body, const Work& work) {
  Schedule(context, seeded(body, work.seed), work);
}

struct Schedules {
  template <class Body>
  static constexpr auto map = &with_seed<&cpu::map<Body>, Body, Work>;
  template <class Body>
  static constexpr auto rows = &with_seed<&cpu::rows<Body>, Body, Work>;
  template <class Epilogue>
  static constexpr auto gemm = &cpu::gemm<Epilogue>;
  template <class Body>
  static constexpr auto attention = &with_seed<&cpu::attention<Body>, Body, AttentionWork>;
  template <class Body>
  static constexpr auto attention_backward = &with_seed<&cpu::attention_backward<Body>, Body, AttentionBackwardWork>;
};

}  // namespace imbrex::tile::cpu
