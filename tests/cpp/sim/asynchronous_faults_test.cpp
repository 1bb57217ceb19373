// Small pipelines, each with one mistake.
#include "imbrex/tile/cuda/hopper/boxes.cuh"
#include "imbrex/tile/cuda/hopper/pipeline.cuh"
#include "support.h"

namespace imbrex::tile::cuda {
namespace {

using test::mentions;

enum class Mistake : std::uint8_t {
  none,
  too_few_bytes,
  too_many_bytes,
  first_phase,
  second_phase,
  early_refill,
  early_read,
  no_proxy_fence,
  no_product_fence,
  other_chips_descriptor,
  no_release
};

class AsynchronousFaults : public test::Simulator {
 protected:
  static constexpr unsigned side = 128, bytes = side * panel_bytes;

  // Loads a tile of ones twice, and each time multiplies it by itself.
  std::string run_with(int architecture, Mistake planted) {
    device = {};
    device.architecture = architecture;
    mistake = planted;
    auto* ones = allocate<std::uint16_t>(bytes / 2);
    std::fill_n(ones, bytes / 2, BFloat16::narrow(1.F));
    boxes = *Boxes::of({ones, {0, 0, 0, 0, 0, 0, 64, 1}, Format::bfloat16}, {}, side, 64, side);
    results = allocate<float>(group_threads);
    return run({1, group_threads, AlignedShared::overhead + bytes}, [&] {
      if (thread_number() == 0) {
        init_barrier(loaded(), 1);
        init_barrier(loaded() + 1, 1);
        fence_proxy();
      }
      auto* address = reinterpret_cast<std::uint32_t*>(loaded() + 2);
      if (architecture == blackwell && warp_number() == 0) take_tensor_memory(address, 32);
      for (unsigned round = 0; round < 2; ++round) {
        sync_block();
        load(round);
        architecture == hopper ? with_wgmma() : with_tcgen05(round);
      }
      sync_block();
      if (architecture == blackwell && warp_number() == 0 && mistake != Mistake::no_release)
        release_tensor_memory(0, 32);
    });
  }

  static Barrier* loaded() { return AlignedShared::barriers(); }
  static BoxTile tile() { return {AlignedShared::tiles(0), side, 1}; }

  void start_load() const {
    if (thread_number() != 0) return;
    arrive_expecting(loaded(), mistake == Mistake::too_few_bytes    ? bytes - 16
                               : mistake == Mistake::too_many_bytes ? bytes + 16
                                                                    : bytes);
    boxes.load(tile(), {}, loaded());
  }

  void load(unsigned round) const {
    start_load();
    wait_for_phase(loaded(), mistake == Mistake::first_phase ? 1 : mistake == Mistake::second_phase ? 0 : round);
    if (mistake == Mistake::no_proxy_fence && thread_number() == 0) write(tile().data, char{0});
    sync_block();
  }

  void with_wgmma() const {
    Accumulator sums[4] = {};
    const std::uint64_t both = mistake == Mistake::other_chips_descriptor ? describe<blackwell>(tile(), true, 0, 0)
                                                                          : describe<hopper>(tile(), true, 0, 0);
    if (mistake != Mistake::no_product_fence) fence_products();
    wgmma<false, false>(BFloat16{}, sums, both, both, false);
    commit_products();
    if (mistake == Mistake::early_refill) start_load();
    if (mistake == Mistake::early_read) write(results + thread_number(), sums[0].at[0] * 2 + 1);
    wait_for_products<0>();
    write(results + thread_number(), sums[3].at[3]);
  }

  void with_tcgen05(unsigned round) const {
    if (thread_number() == 0) {
      const std::uint64_t both = describe<blackwell>(tile(), true, 0, 0);
      tcgen05_mma(0, both, both, kind_of_product(Format::bfloat16, side, 32, {true, true}), false);
      arrive_after_products(loaded() + 1);
      if (mistake == Mistake::early_refill) start_load();
    }
    sync_block();
    if (mistake != Mistake::early_read) wait_for_phase(loaded() + 1, round);
    write(results + thread_number(), from_bits(read_tensor_memory(warp_number() * warp_width << 16).at[7]));
  }

  void expect_on_both(Mistake planted, const char* report) {
    for (const int architecture : {hopper, blackwell}) EXPECT_TRUE(mentions(run_with(architecture, planted), report));
  }

  Mistake mistake = Mistake::none;
  Boxes boxes;
  float* results = nullptr;
};

TEST_F(AsynchronousFaults, None) {
  for (const int architecture : {hopper, blackwell}) {
    EXPECT_EQ(run_with(architecture, Mistake::none), "");
    EXPECT_EQ(std::count(results, results + group_threads, 16.F), group_threads);
  }
}

TEST_F(AsynchronousFaults, AnAccumulatorReadTooEarly) { expect_on_both(Mistake::early_read, "read before its wait"); }
TEST_F(AsynchronousFaults, AStageOverwritten) { expect_on_both(Mistake::early_refill, "overwritten in flight"); }
TEST_F(AsynchronousFaults, AMissingProxyFence) { expect_on_both(Mistake::no_proxy_fence, "a proxy fence is missing"); }

TEST_F(AsynchronousFaults, AWrongPhase) {
  expect_on_both(Mistake::first_phase, "wrong phase");
  expect_on_both(Mistake::second_phase, "wrong phase");
}

TEST_F(AsynchronousFaults, AWrongByteCount) {
  expect_on_both(Mistake::too_few_bytes, "a wrong byte count: 16 more came");
  expect_on_both(Mistake::too_many_bytes, "16 bytes that no load brings");
}

TEST_F(AsynchronousFaults, UnreleasedTensorMemory) {
  EXPECT_TRUE(mentions(run_with(blackwell, Mistake::no_release), "without releasing its tensor memory"));
}

TEST_F(AsynchronousFaults, MistakesOfWgmma) {
  EXPECT_TRUE(mentions(run_with(hopper, Mistake::no_product_fence), "wgmma.fence is missing"));
  EXPECT_TRUE(mentions(run_with(hopper, Mistake::other_chips_descriptor), "a descriptor has other bits"));
}

TEST_F(AsynchronousFaults, AnOperandsRegistersWrittenInFlight) {
  device.architecture = hopper;
  const auto hasty = [] {
    for (unsigned row = 0; row < 16; ++row) write(tile().at(row, thread_number() % 64), char{0});
    fence_proxy();
    sync_block();
    Accumulator sums[8] = {};
    Words<4> a{};
    fence_products();
    wgmma(BFloat16{}, sums, a, describe<hopper>(tile(), false, 0, 0));
    commit_products();
    a.at[3] = 1;
    wait_for_products<0>();
  };
  EXPECT_TRUE(mentions(run({1, group_threads, AlignedShared::overhead + bytes}, hasty), "written before its wait"));
}

TEST_F(AsynchronousFaults, AnArrivalInABlockThatHasEnded) {
  device.architecture = hopper;
  const auto late = [] {
    if (thread_number() == 0) init_barrier(loaded(), 1);
    sync_cluster();
    if (thread_number() == 0) arrive_in_block(loaded(), 1 - block_number());
  };
  EXPECT_TRUE(
      mentions(run({2, warp_width, AlignedShared::overhead, 2}, late), "a block of its cluster that has ended"));
}

TEST_F(AsynchronousFaults, AnArrivalLeftAtANamedBarrier) {
  device.architecture = hopper;
  EXPECT_TRUE(
      mentions(run({1, warp_width}, [] { arrive_among_some(1, 2 * warp_width); }), "arrivals at a named barrier"));
}

TEST_F(AsynchronousFaults, MoreRegistersThanWereGivenUp) {
  device.architecture = hopper;
  const auto greedy = [] { warp_number() < group_warps ? lower_registers<56>() : raise_registers<232>(); };
  EXPECT_TRUE(mentions(run({1, 3 * group_threads}, greedy), "registers that no other warp gives up"));
}

}  // namespace
}  // namespace imbrex::tile::cuda
