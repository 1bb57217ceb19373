// Issues Arm's optional instructions by their encodings. Neither GNU's assembler nor Clang 14's takes their names
// unless the whole file is for a later architecture, which would shut older processors out.
#pragma once

#include "imbrex/tile/cpu/isa/neon.h"

namespace imbrex::tile::cpu::isa {

// `Encoding` is that of the instruction on v0, v0 and v0. The symbols turn a register's name into its number.
template <std::uint32_t Encoding>
void accumulate_by(Bits& sum, Bits first, Bits second) {
  asm volatile(
      ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,17,18,19,20,21,22,23,24,25,26,27,28,29,30,31\n"
      ".set .Lv\\n, \\n\n"
      ".endr\n"
      ".inst %c3 | .L%0 | (.L%1 << 5) | (.L%2 << 16)"
      : "+w"(sum)
      : "w"(first), "w"(second), "i"(Encoding));
}

}  // namespace imbrex::tile::cpu::isa
