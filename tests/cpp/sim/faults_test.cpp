// What the simulator notices, on kernels of a few lines.
#include <set>

#include "imbrex/tile/cuda/fragments.cuh"
#include "support.h"

namespace imbrex::test {
namespace {

using namespace tile::cuda;  // NOLINT(google-build-using-namespace)

float* shared_floats() { return reinterpret_cast<float*>(shared_memory()); }

TEST_F(Simulator, SharedMemoryStartsPoisonedInEveryBlock) {
  auto* seen = allocate<float>(3);
  run({3, 32, 128}, [&] {
    const float found = read(shared_floats() + thread_number());
    write(shared_floats() + thread_number(), 1.F);
    if (thread_number() == 5) write(seen + block_number(), found);
  });
  EXPECT_TRUE(std::all_of(seen, seen + 3, [](float x) { return std::isnan(x); }));
}

TEST_F(Simulator, ACopyPoisonsAtOnceAndLandsAtItsOwnWait) {
  auto* source = allocate<float>(4);
  std::fill_n(source, 4, 7.F);
  std::vector<float> seen;
  run({1, 32, 32}, [&] {
    if (thread_number() > 0) return;
    write(shared_floats(), 1.F);
    for (const int chunk : {0, 4}) {
      copy_async(shared_floats() + chunk, source, 8);
      commit_copies();
    }
    seen.push_back(read(shared_floats()));
    wait_for_copies<1>();
    for (const int word : {4, 1, 2}) seen.push_back(read(shared_floats() + word));
  });
  ASSERT_EQ(seen.size(), 4);
  EXPECT_TRUE(std::isnan(seen[0]) && std::isnan(seen[1]));
  EXPECT_EQ(seen[2], 7.F);
  EXPECT_EQ(seen[3], 0.F);
}

TEST_F(Simulator, TheSeedDecidesTheOrderOfWarps) {
  const auto order = [&](unsigned seed) {
    std::vector<unsigned> warps;
    device.seed = seed;
    run({1, 128}, [&] {
      if (lane_number() == 0) warps.push_back(warp_number());
    });
    return warps;
  };
  std::set<std::vector<unsigned>> orders;
  for (unsigned seed = 0; seed < 40; ++seed) orders.insert(order(seed));
  EXPECT_GT(orders.size(), 12);
  EXPECT_EQ(order(3), order(3));
}

TEST_F(Simulator, ReportsDeadlock) {
  EXPECT_TRUE(mentions(run({1, 64}, [] { warp_number() == 1 ? sync_block() : void(); }), "deadlock"));
  EXPECT_TRUE(mentions(run({1, 32}, [] { lane_number() < 9 ? sync_block() : void(shuffle_xor(0, 1)); }), "deadlock"));
  EXPECT_EQ(run({1, 64}, sync_block), "");
}

TEST_F(Simulator, ReportsBadAccesses) {
  auto* data = allocate<float>(31);
  EXPECT_EQ(run({1, 32}, [&] { write(data + thread_number(), 0.F); }),
            "thread 31 of block 0: a write of 4 bytes is out of bounds");
  EXPECT_TRUE(mentions(run({1, 32}, [&] { read_floats<4>(data + 2); }), "misaligned"));
  EXPECT_TRUE(mentions(run({1, 32, 64}, [] { read(shared_floats() + 16); }), "out of bounds"));
  EXPECT_TRUE(mentions(run({1, 32, 64}, [&] { load_matrices<false>(data); }), "out of bounds"));
  EXPECT_TRUE(mentions(run({1, 32, 64}, [&] { copy_async(shared_memory(), data + 28, 16); }), "out of bounds"));
}

TEST_F(Simulator, HasOnlyWhatItsArchitectureHas) {
  EXPECT_EQ(run({1, 32, 163 << 10}, [] {}), "");
  device.architecture = turing;
  EXPECT_TRUE(mentions(run({1, 32, 65 << 10}, [] {}), "shared memory"));
  EXPECT_TRUE(mentions(run({1, 32, 16}, [] { copy_async(shared_memory(), nullptr, 0); }), "needs sm_80"));
  Accumulator sums{};
  EXPECT_TRUE(mentions(run({1, 32}, [&] { mma(tile::Float16{}, sums, Words<4>{}, Words<2>{}); }), "needs sm_80"));
}

TEST_F(Simulator, CountsBankConflicts) {
  const auto conflicts = [&](std::size_t stride) {
    device.counters = {};
    run({1, 32, 4096}, [&] { read(shared_floats() + stride * lane_number()); });
    return device.counters.bank_conflicts;
  };
  EXPECT_EQ(conflicts(0), 0);
  EXPECT_EQ(conflicts(1), 0);
  EXPECT_EQ(conflicts(2), 1);
  EXPECT_EQ(conflicts(32), 31);
}

struct NoSwizzle {
  static unsigned of(unsigned /*row*/) { return 0; }
};

struct HalfSwizzle {
  static unsigned of(unsigned row) { return row % 4; }
};

class Swizzles : public Simulator {
 protected:
  // Whether fragments that are read through one pattern are right, after the tile was written through another.
  template <class Written, class Read>
  bool round_trip() {
    auto* numbers = allocate<std::uint16_t>(Index{16} * 64);
    for (int i = 0; i < 16 * 64; ++i) numbers[i] = i;
    bool right = true;
    device.counters = {};
    run({1, 32, 16 * panel_bytes}, [&] {
      fetch<SynchronousCopies>(SharedTile<tile::Float16, Written>{shared_memory(), 16, 1}, {numbers, 64, 1}, 16, 64,
                               32);
      sync_block();
      const auto a = load_quarters<true, Lines::k_major>(SharedTile<tile::Float16, Read>{shared_memory(), 16, 1}, 0, 0);
      right &= (a.at[0] & 0xffff) == row_of_sum(0) * 64 + column_of_sum(0);
    });
    return right;
  }
};

TEST_F(Swizzles, AWrongOneGivesWrongNumbersOrConflicts) {
  using Right = Swizzle<tile::Float16>;
  EXPECT_TRUE((round_trip<Right, Right>()));
  EXPECT_EQ(device.counters.bank_conflicts, 0);
  EXPECT_FALSE((round_trip<Right, HalfSwizzle>()));
  EXPECT_TRUE((round_trip<NoSwizzle, NoSwizzle>()));
  EXPECT_EQ(device.counters.bank_conflicts, 4 * 7);
}

}  // namespace
}  // namespace imbrex::test
