// Arm's SMMLA and BFMMLA. A register holds two words of each of two lines, and the sums are a 2 x 2 matrix by rows.
#pragma once

#include "imbrex/tile/cpu/gemm/block_kernel.h"
#include "imbrex/tile/cpu/isa/arm_encoding.h"
#include "imbrex/tile/cpu/shuffle.h"

namespace imbrex::tile::cpu {

template <class WordsOfFormat, std::uint32_t Encoding>
struct Mmla {
  using Words = WordsOfFormat;
  static constexpr Index rows = 8, columns = 12, k_words = 4;  // 24 accumulators, 4 of A and 2 of B

  // Each line gets its two words side by side.
  template <Index Lines>
  static void interleave(float* words) {
    constexpr Index vectors = Lines / width;
    for (Index k = 0; k < k_words; k += 2, words += 2 * Lines) {
      Floats plain[2 * vectors];
      unrolled<2 * vectors>([&](auto i) { plain[i] = load(words + i * width); });
      unrolled<vectors>([&](auto i) {
        store(words + 2 * i * width, shuffle<Zip<0>>(plain[i], plain[vectors + i]));
        store(words + (2 * i + 1) * width, shuffle<Zip<1>>(plain[i], plain[vectors + i]));
      });
    }
  }

  static void arrange_a(float* words) { interleave<rows>(words); }
  static void arrange_b(float* words) { interleave<columns>(words); }
  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) { isa::accumulate_by<Encoding>(sum, a, b); }

  IMBREX_FLATTEN static void multiply(const WordProduct<Words, rows, columns>& block, Prefetcher& prefetcher) {
    constexpr Index down = rows / 2, across = columns / 2;
    isa::Bits sums[down][across];
    unrolled<down>([&](auto i) { unrolled<across>([&](auto j) { sums[i][j] = isa::Bits{}; }); });

    const float *a = block.a_words(), *b = block.b_words();
    Prefetcher::Run run = prefetcher.resume();
    for (Index left = block.words(); left > 0; left -= k_words) {
      prefetcher.step(run);
      unrolled<k_words / 2>([&](auto /*number*/) {
        isa::Bits of_a[down];  // NOLINT(misc-const-correctness)
        unrolled<down>([&](auto i) { of_a[i] = to_bits(load(a + i * width)).raw; });
        unrolled<across / 2>([&](auto pair) {
          const isa::Bits of_b[] = {to_bits(load(b)).raw, to_bits(load(b + width)).raw};
          unrolled<2>(
              [&](auto j) { unrolled<down>([&](auto i) { accumulate(sums[i][2 * pair + j], of_a[i], of_b[j]); }); });
          b += 2 * Index{width};
        });
        a += 2 * rows;
      });
    }
    prefetcher.pause(run);

    unrolled<down>([&](auto i) {
      unrolled<across / 2>([&](auto j) {
        const Floats left = from_bits(Bits(sums[i][2 * j])), right = from_bits(Bits(sums[i][2 * j + 1]));
        block.finish(2 * i, j * width, to_bits(shuffle<ZipBlocks<2, 0>>(left, right)));
        block.finish(2 * i + 1, j * width, to_bits(shuffle<ZipBlocks<2, 1>>(left, right)));
      });
    });
  }
};

// smmla sum.4s, a.16b, b.16b
struct Smmla : Mmla<Int8Words, 0x4e80a400U> {
  static constexpr const char* name = "SMMLA int8";
  static bool is_supported() { return isa::processor().i8mm; }

  // SDOT is as fast or faster on Apple's and Qualcomm's cores.
  static bool pays() { return !isa::processor().is_apple && !isa::processor().is_qualcomm; }
};

// bfmmla sum.4s, a.8h, b.8h. It rounds its sums to odd, and takes subnormal numbers for zero.
struct Bfmmla : Mmla<BFloat16Words, 0x6e40ec00U> {
  static constexpr const char* name = "BFMMLA bf16";
  static bool is_supported() { return isa::processor().bf16; }

  // Apple's cores run it at half the rate of float32. The maker decides, and no timing, so that the bits repeat.
  static bool pays() { return !isa::processor().is_apple; }
};

// bfdot sum.4s, a.8h, b.8h. It rounds as BFMMLA does, and suits blocks that are too small to be worth interleaving.
struct BfdotPairs {
  static constexpr const char* name = "BFDOT pairs";
  static bool is_supported() { return Bfmmla::is_supported(); }
  static bool pays() { return Bfmmla::pays(); }
  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) { isa::accumulate_by<0x6e40fc00U>(sum, a, b); }
};

}  // namespace imbrex::tile::cpu
