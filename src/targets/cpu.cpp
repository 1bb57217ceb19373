// Compiled once for each instruction set.
#include "imbrex/tile/cpu/schedules.h"
#include "targets/target.h"

const imbrex::Target* imbrex_target() {
  static constexpr imbrex::Target target{imbrex::tile::cpu::Schedules{}, {imbrex::tile::cpu::run_at_peak}};
  return &target;
}
