#include "support.h"

namespace imbrex::test {
namespace {

TEST(HostWorkspace, KeepsTheScratchOfALargeTeamAtAnyDepth) {
  constexpr std::size_t megabyte = 1 << 20;
  HostWorkspace workspace;
  auto* scratch = static_cast<char*>(workspace.take_for_workers(80, megabyte));
  scratch[40 * megabyte] = 7;
  workspace.give_back();

  workspace.take(100);
  ASSERT_EQ(workspace.take_for_workers(70, megabyte), scratch);
  EXPECT_EQ(scratch[40 * megabyte], 7);
  EXPECT_NE(workspace.take_for_workers(2, 100), scratch);  // because that is in use
  workspace.give_back();
  workspace.release();  // which must leave the blocks that are in use
  EXPECT_EQ(scratch[40 * megabyte], 7);
  workspace.give_back();
  workspace.give_back();
  EXPECT_EQ(workspace.take_for_workers(3, 100), scratch);
  workspace.give_back();
}

}  // namespace
}  // namespace imbrex::test
