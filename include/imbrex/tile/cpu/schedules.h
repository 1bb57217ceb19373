// The CPU target.
#pragma once

#include "imbrex/tile/cpu/attention_backward.h"
#include "imbrex/tile/cpu/gemm.h"
#include "imbrex/tile/cpu/map.h"
#include "imbrex/tile/cpu/peak.h"
#include "imbrex/tile/cpu/rows.h"

namespace imbrex::tile::cpu {

struct Schedules {
  template <class Body>
  static constexpr auto map = &cpu::map<Body>;
  template <class Body>
  static constexpr auto rows = &cpu::rows<Body>;
  template <class Epilogue>
  static constexpr auto gemm = &cpu::gemm<Epilogue>;
  template <class Body>
  static constexpr auto attention = &cpu::attention<Body>;
  template <class Body>
  static constexpr auto attention_backward = &cpu::attention_backward<Body>;
  static constexpr auto run_at_peak = &cpu::run_at_peak;
};

}  // namespace imbrex::tile::cpu
