// Chooses a unit for `tl.dot`. It is compiled once for each instruction set.
#include "targets/dots/units.h"

namespace imbrex::triton {

const DotUnit* choose_dot_unit(FactorType type, DotShape shape) {
  for (const DotUnit& unit : tile::cpu::dots::units) {
    if (unit.type == type && unit.takes(shape) && unit.is_supported() && unit.pays() && tile::cpu::dots::passes(unit))
      return &unit;
  }
  return nullptr;
}

}  // namespace imbrex::triton
