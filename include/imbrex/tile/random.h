// Counter-based random numbers: a draw depends on its key and position alone, so a backward pass
// redraws what the forward pass drew, on any number of threads.
#pragma once

#include <type_traits>

#include "imbrex/tile/expression.h"

namespace imbrex::tile {

class Random {
 public:
  // Streams of one seed are unrelated. Each repeats after 2^32 draws.
  IMBREX_KERNEL explicit Random(std::uint64_t seed, std::uint64_t stream = 0) {
    std::uint64_t key = seed + (stream + 1) * 0x9e3779b97f4a7c15U;  // SplitMix64
    key = (key ^ (key >> 30)) * 0xbf58476d1ce4e5b9U;
    key = (key ^ (key >> 27)) * 0x94d049bb133111ebU;
    key ^= key >> 31;
    low_ = static_cast<std::uint32_t>(key);
    high_ = static_cast<std::uint32_t>(key >> 32);
  }

  // Returns the same stream without its first `count` draws.
  IMBREX_KERNEL Random after(std::uint64_t count) const {
    Random later = *this;
    later.low_ += static_cast<std::uint32_t>(count);
    return later;
  }

  // 32 bits for each lane of `position`, the best of them at the top. Half of the key enters between
  // the rounds, so that two streams are not shifted copies of each other.
  template <class Bits>
  IMBREX_KERNEL Bits bits(Bits position) const {
    Bits x = (position + low_) * 0x9e3779b1U;
    x = (x ^ (x >> 16) ^ high_) * 0x21f0aaadU;
    return (x ^ (x >> 15)) * 0x735a2d97U;
  }

  // Returns numbers in [0, 1), from 23 of those bits.
  template <class Positions>
  IMBREX_KERNEL auto uniform(Positions positions) const {
    const Random random = *this;
    return elementwise([random](auto at) { return from_bits((random.bits(at) >> 9) ^ 0x3f800000U) - 1.F; }, positions);
  }

  // Box and Muller's. The second draw that it needs is from half a period away.
  template <class Positions>
  IMBREX_KERNEL auto normal(Positions positions) const {
    return sqrt(log(1.F - uniform(positions)) * -2.F) * cos(uniform(positions ^ 0x80000000U) * 6.28318531F);
  }

 private:
  std::uint32_t low_ = 0, high_ = 0;
};

template <class Body, class = void>
constexpr bool draws = false;
template <class Body>
constexpr bool draws<Body, std::void_t<decltype(&Body::reseed)>> = true;

// A seed lies in the target's memory, where a CUDA graph can change it, so it is the schedule that hands it over.
template <class Body>
IMBREX_KERNEL Body seeded(Body body, [[maybe_unused]] const std::uint64_t* seed) {
  if constexpr (draws<Body>) {
    if (seed != nullptr) body.reseed(*seed);
  }
  return body;
}

}  // namespace imbrex::tile
