// Arm's SDOT: each lane adds the products of its four bytes with the four of one lane of another register.
#pragma once

#include "imbrex/tile/cpu/gemm/block_kernel.h"
#include "imbrex/tile/cpu/isa/arm_encoding.h"

namespace imbrex::tile::cpu {

struct Sdot {
  static constexpr const char* name = "SDOT int8";
  static bool is_supported() { return isa::processor().dotprod; }
  static bool pays() { return true; }

  using Words = Int8Words;
  static constexpr Index rows = 8, columns = 12, k_words = 4;  // 24 accumulators, 3 of B and 2 of A
  static void arrange_a(float* /*words*/) {}
  static void arrange_b(float* /*words*/) {}

  // sdot sum.4s, b.16b, a.4b[Lane]
  template <std::uint32_t Lane = 0>
  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) {
    isa::accumulate_by<0x4f80e000U | Lane % 2 << 21 | Lane / 2 << 11>(sum, b, a);
  }

  IMBREX_FLATTEN static void multiply(const WordProduct<Words, rows, columns>& block, Prefetcher& prefetcher) {
    constexpr Index vectors = columns / width;
    isa::Bits sums[rows][vectors];
    unrolled<rows>([&](auto i) { unrolled<vectors>([&](auto j) { sums[i][j] = isa::Bits{}; }); });

    const float *a = block.a_words(), *b = block.b_words();
    Prefetcher::Run run = prefetcher.resume();
    for (Index left = block.words(); left > 0; left -= k_words) {
      prefetcher.step(run);
      unrolled<k_words>([&](auto /*number*/) {
        const isa::Bits of_a[] = {to_bits(load(a)).raw, to_bits(load(a + width)).raw};
        unrolled<vectors>([&](auto j) {
          const Bits of_b = to_bits(load(b + j * width));
          unrolled<rows>(
              [&](auto i) { accumulate<decltype(i)::value % width>(sums[i][j], of_a[i / width], of_b.raw); });
        });
        a += rows;
        b += columns;
      });
    }
    prefetcher.pause(run);
    unrolled<rows>([&](auto i) { unrolled<vectors>([&](auto j) { block.finish(i, j * width, sums[i][j]); }); });
  }
};

// See byte_kernel.h.
struct SdotQuads {
  static constexpr const char* name = "SDOT quads";
  static constexpr bool takes_unsigned_a = false;
  static bool is_supported() { return isa::processor().dotprod; }
  static bool pays() { return true; }

  // sdot sum.4s, a.16b, b.16b
  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) { isa::accumulate_by<0x4e809400U>(sum, a, b); }
};

namespace isa {
using FewRowsAtoms = List<SdotQuads>;
using ExactQuadAtoms = List<SdotQuads>;
}  // namespace isa

}  // namespace imbrex::tile::cpu
