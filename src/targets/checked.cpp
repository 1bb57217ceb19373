#include "imbrex/tile/checked/schedules.h"
#include "targets/target.h"

const imbrex::Target* imbrex_target() {
  static constexpr imbrex::Target target{imbrex::tile::checked::Schedules{}, {}};
  return &target;
}
