// Every unit for `tl.dot` of one instruction set that can run here, whether or not it would be chosen.
#include <gtest/gtest.h>

#include "targets/dots/units.h"

#ifdef IMBREX_EMULATES_AMX
#include "amx/emulator.h"
#include "targets/dots/amx_unit.h"
#endif

namespace imbrex::tile::cpu::dots {
namespace {

void check(const DotUnit& unit) {
  SCOPED_TRACE(unit.name);
  for (const triton::DotShape shape :
       {triton::DotShape{1, 16, 16}, {2, 64, 32}, {16, 32, 16}, {32, 32, 64}, {64, 128, 128}, {32, 32, 2048}}) {
    if (!unit.takes(shape)) continue;
    for (int bits = 0; bits < 8; ++bits) {
      const Trial trial{shape, (bits & 1) != 0, (bits & 2) != 0, (bits & 4) != 0};
      // Lines are adjacent only in whole vectors.
      if (trial.left_has_adjacent_lines && shape.rows % 16 != 0) continue;
      EXPECT_TRUE(passes(unit, trial)) << shape.rows << " x " << shape.columns << " x " << shape.size_k << ", " << bits;
    }
  }
}

TEST(DotUnits, EachGivesExactSumsInEveryLayout) {
  for (const DotUnit& unit : units) {
    if (unit.is_supported()) check(unit);
  }
}

TEST(DotUnits, TheSelfTestFindsAWrongProduct) {
  DotUnit broken = units.back();
  broken.multiply = [](const PackedDot& dot, Prefetcher& prefetcher) {
    PackedDot half = dot;
    half.shape.size_k /= 2;
    units.back().multiply(half, prefetcher);
  };
  EXPECT_FALSE(passes(broken));
}

#ifdef IMBREX_EMULATES_AMX
TEST(DotUnits, AmxGivesExactSumsInEveryLayout) {
  if (!isa::processor().amx_int8) {
    amx::start_emulating();
  } else if (!isa::may_use_tiles()) {
    GTEST_SKIP() << "the system does not allow AMX";
  }
  check(AmxUnit<AmxInt8, FourBytes>::record(FactorType::int8));
  check(keeping_subnormals<AmxUnit<AmxBFloat16, TwoBFloat16>>());
}
#endif

}  // namespace
}  // namespace imbrex::tile::cpu::dots
