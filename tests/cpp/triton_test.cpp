// What generated Triton code calls, on the target whose header is IMBREX_TRITON_TARGET.
#include IMBREX_TRITON_TARGET

#include "runtime/triton.h"

#include <gtest/gtest.h>

#include <numeric>

#include "imbrex/runtime.h"
#include "jit/triton/debug.h"
#include "jit/triton/libdevice.h"

namespace imbrex::triton {
namespace {

// Each program takes a row's largest element off it, and writes it reversed.
void centre(Program& program, f32* x, f32* y, i32 width) {
  const Index start = Index{program.id(0)} * width;
  const Range live = Range{0, 128}.below(width);
  auto& row = program.block<f32[128]>(0);
  load<128>(program, row, contiguous(x + start), live, -infinity);
  const f32 largest = reduce<128>(program, maximum<f32>, [&](int j) { return row[j]; });
  store<128>(program, indexed(y + start, [&](int j) { return width - 1 - j; }), live,
             [&](int j) { return row[j] - largest; });
}

TEST(Triton, RunsEachProgramOnItsOwnRow) {
  constexpr int rows = 70, width = 100;
  std::vector<float> x(Index{rows} * width), y(x.size());
  std::iota(x.begin(), x.end(), 0.F);
  const u64 bytes = x.size() * sizeof(float);
  const u64 words[] = {bitcast<u64>(x.data()), bitcast<u64>(y.data()), width, bytes, 0, bytes, 0, 0, 0};
  HostWorkspace workspace;
  const auto entry = [](const Context& context, const Launch& launch) {
    run<centre>(context, launch, {"centre", 512, 128, false, {"x", "y", "width"}});
  };
  run_module(entry, {&workspace, {}}, {{rows, 1, 1}, words});
  for (std::size_t i = 0; i < y.size(); ++i) ASSERT_EQ(y[i], -static_cast<float>(i % width));
}

TEST(Triton, NoDivisionOrShiftTraps) {
  constexpr i64 lowest = std::numeric_limits<i64>::min();
  EXPECT_EQ(divide<i64>(lowest, -1), lowest);
  EXPECT_EQ(modulo<i64>(lowest, -1), 0);
  EXPECT_EQ(modulo(-7, 0), -7);
  EXPECT_EQ(shift_left(1U, 32U), 0U);
  EXPECT_EQ(shift_right(-8, 40), -1);
}

TEST(Triton, ADoubleIsRoundedOnceToHalfPrecision) {
  EXPECT_EQ(to<f32>(to<f16>(1 + 0x1p-11 + 0x1p-40)), 1 + 0x1p-10F);
  EXPECT_EQ(to<f32>(to<f16>(1 + 0x1p-11)), 1.F);
}

}  // namespace
}  // namespace imbrex::triton
