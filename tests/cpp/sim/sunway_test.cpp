// What the Sunway simulator notices, and whether its model gives back the figures that it was built from.
#include <athread.h>
#include <crts.h>
#include <gtest/gtest.h>
#include <simd.h>

#include <functional>

#include "mentions.h"
#include "sim/sunway/model.h"

namespace imbrex::test {
namespace {

using sim::sunway::modelled_seconds;

constexpr double hertz = 2.25e9;

struct alignas(128) MainMemory {
  char bytes[64][64 << 10];
} memory;

char* own_memory() { return memory.bytes[CRTS_tid]; }

// Returns the fault's message, if there is one.
std::string run(std::function<void()> kernel) {
  try {
    athread_spawn([](void* erased) { (*static_cast<std::function<void()>*>(erased))(); }, &kernel);
    athread_join();
  } catch (const sim::Fault& fault) {
    return fault.what();
  }
  return "";
}

double cycles_of(const std::function<void()>& kernel) {
  const double start = modelled_seconds();
  EXPECT_EQ(run([] {}), "");
  const double launched = modelled_seconds();
  EXPECT_EQ(run(kernel), "");
  return (modelled_seconds() - launched - (launched - start)) * hertz;
}

crts_rply_t* reply_words() {
  auto* words = static_cast<crts_rply_t*>(ldm_malloc(2 * sizeof(int)));
  words[0] = words[1] = 0;
  return words;
}

TEST(Sunway, ReportsAnLdmOverflow) {
  EXPECT_EQ(run([] { ldm_malloc(210 << 10); }), "");
  EXPECT_TRUE(mentions(run([] { ldm_malloc(200 << 10), ldm_malloc(11 << 10); }), "LDM overflow"));
}

TEST(Sunway, AMissingWaitReadsPoisonAndIsReported) {
  std::vector<float> seen;
  *reinterpret_cast<float*>(memory.bytes) = 7;
  const auto fetch = [&](bool waits) {
    return run([&] {
      if (CRTS_tid > 0) return;
      auto* buffer = static_cast<float*>(ldm_malloc(4));
      seen = {*buffer};
      *buffer = 1;
      crts_rply_t reply = 0;
      CRTS_dma_iget(buffer, own_memory(), 4, &reply);
      if (waits) CRTS_dma_wait_value(&reply, 1);
      seen.push_back(*buffer);
    });
  };
  EXPECT_TRUE(mentions(fetch(false), "never waited for"));
  EXPECT_TRUE(std::isnan(seen[0]) && std::isnan(seen[1]));
  EXPECT_EQ(fetch(true), "");
  EXPECT_EQ(seen[1], 7);
}

TEST(Sunway, ReportsAnUnalignedTransfer) {
  EXPECT_TRUE(mentions(run([] { CRTS_dma_get(ldm_malloc(8), own_memory() + 2, 4); }), "unaligned"));
  EXPECT_TRUE(mentions(run([] { CRTS_dma_put(own_memory(), ldm_malloc(8), 6); }), "unaligned"));
}

TEST(Sunway, ReportsAMismatchedBarrierAndAReplyThatNeverComes) {
  EXPECT_EQ(run([] { CRTS_rid == 2 ? CRTS_ssync_row() : void(); }), "");
  EXPECT_TRUE(mentions(run([] { CRTS_tid == 9 ? CRTS_ssync_row() : CRTS_ssync_array(); }), "deadlock"));
  EXPECT_TRUE(mentions(run([] { CRTS_tid == 9 ? void() : CRTS_ssync_col(); }), "deadlock"));
  EXPECT_TRUE(mentions(run([] { CRTS_rma_wait_value(reply_words(), 1); }), "deadlock: it waits for a reply"));
}

TEST(Sunway, ReportsABufferReusedInFlight) {
  const auto after_put = [](const std::function<void(char*)>& misuse) {
    return run([&] {
      auto* buffer = static_cast<char*>(ldm_malloc(128));
      crts_rply_t reply = 0;
      CRTS_dma_iput(own_memory(), buffer, 128, &reply);
      misuse(buffer);
      CRTS_dma_wait_value(&reply, 1);
    });
  };
  EXPECT_TRUE(mentions(after_put([](char* buffer) { buffer[5] = 1; }), "in flight"));
  EXPECT_TRUE(mentions(after_put([](char* buffer) { CRTS_dma_get(buffer + 64, own_memory(), 4); }), "in flight"));
}

TEST(Sunway, RefusesADirectAccessToMainMemory) {
  const auto load = [] {
    floatv8 x;
    simd_load(x, reinterpret_cast<float*>(own_memory()));
  };
  EXPECT_TRUE(mentions(run(load), "direct access to main memory"));
}

TEST(Sunway, ABroadcastReachesItsRowAndItsSender) {
  int sum = 0;
  const auto broadcast = [&] {
    auto* numbers = static_cast<int*>(ldm_malloc(8));
    crts_rply_t* replies = reply_words();
    numbers[0] = CRTS_tid;
    CRTS_ssync_array();
    if (CRTS_cid == 3) CRTS_rma_row_ibcast(numbers + 1, numbers, 4, replies, replies + 1);
    CRTS_rma_wait_value(replies + 1, 1);
    CRTS_rma_wait_value(replies, CRTS_cid == 3 ? 1 : 0);
    sum += numbers[1] == 8 * CRTS_rid + 3 ? 1 : 0;
  };
  EXPECT_EQ(run(broadcast), "");
  EXPECT_EQ(sum, 64);
}

#define EXPECT_WITHIN_15_PERCENT(value, expected) EXPECT_NEAR(value, expected, 0.15 * (expected))

double dma_cycles(bool reads, int cores, int bytes, int times, int offset = 0) {
  return cycles_of([&] {
    void* buffer = ldm_malloc(bytes);
    for (int i = 0; CRTS_tid < cores && i < times; ++i)
      reads ? CRTS_dma_get(buffer, own_memory() + offset, bytes) : CRTS_dma_put(own_memory() + offset, buffer, bytes);
  });
}

TEST(SunwayModel, GivesTheMeasuredDmaFigures) {
  for (const int bytes : {4 << 10, 8 << 10, 64 << 10}) {
    EXPECT_WITHIN_15_PERCENT(64.0 * 8 * bytes * hertz / dma_cycles(true, 64, bytes, 8), 47.8e9);
    EXPECT_WITHIN_15_PERCENT(64.0 * 8 * bytes * hertz / dma_cycles(false, 64, bytes, 8), 36e9);
  }
  EXPECT_WITHIN_15_PERCENT(dma_cycles(true, 1, 128, 1), 441);
  EXPECT_WITHIN_15_PERCENT(dma_cycles(false, 1, 128, 1), 237);
}

TEST(SunwayModel, AMisalignedWriteIsTwelveTimesSlower) {
  const auto stream = [](int offset) {
    return cycles_of([&] {
      void* buffer = ldm_malloc(128);
      crts_rply_t reply = 0;
      for (int i = 0; i < 100; ++i) CRTS_dma_iput(own_memory() + offset + std::ptrdiff_t{256} * i, buffer, 128, &reply);
      CRTS_dma_wait_value(&reply, 100);
    });
  };
  EXPECT_WITHIN_15_PERCENT(stream(4) / stream(0), 12);
}

TEST(SunwayModel, GivesTheMeasuredRmaFigures) {
  const auto rma_cycles = [](int bytes, int times) {
    return cycles_of([&] {
      void* buffer = ldm_malloc(bytes);
      crts_rply_t* replies = reply_words();
      CRTS_ssync_array();
      for (int i = 1; i <= times; ++i) {
        if (CRTS_tid == 0) CRTS_rma_iput(buffer, replies, bytes, 1, buffer, replies + 1);
        if (CRTS_tid < 2) CRTS_rma_wait_value(replies + CRTS_tid, i);
      }
    });
  };
  const auto each = [&](int bytes) { return rma_cycles(bytes, 1) - rma_cycles(bytes, 0); };
  EXPECT_WITHIN_15_PERCENT(each(4), 123);
  EXPECT_WITHIN_15_PERCENT((1 << 10) / each(1 << 10), 6.6);
  EXPECT_WITHIN_15_PERCENT((4 << 10) / each(4 << 10), 14.9);
  EXPECT_WITHIN_15_PERCENT((64 << 10) / each(64 << 10), 24.5);
}

TEST(SunwayModel, ArithmeticHidesBehindATransferButNotBehindAWait) {
  const auto with_arithmetic = [](bool overlapped) {
    return cycles_of([&] {
      crts_rply_t reply = 0;
      CRTS_dma_iget(ldm_malloc(8 << 10), own_memory(), 8 << 10, &reply);
      if (!overlapped) CRTS_dma_wait_value(&reply, 1);
      floatv8 x{};
      for (int i = 0; i < 20000; ++i) x = simd_vmas(x, x, x);
      CRTS_dma_wait_value(&reply, 1);
    });
  };
  EXPECT_NEAR(with_arithmetic(false) - with_arithmetic(true), 20000, 2);
}

}  // namespace
}  // namespace imbrex::test
