// Makes the record of a kernel that multiplies one block of K into a whole tile, in int8 or in bfloat16.
//
// Packing leaves a block as words of four bytes, each with some steps of K of one line, and adjacent lines side by
// side. An instruction that wants another order gets it while the block is still in L1.
//
// A kernel has a `name`, `is_supported()`, `pays()`, its `Words`, its `rows` and `columns`, the `k_words` that it
// takes at a time, `arrange_a` and `arrange_b` for that many, and `multiply(block, prefetcher)`.
#pragma once

#include "imbrex/tile/cpu/gemm/block_walk.h"
#include "imbrex/tile/cpu/gemm/pack_int8.h"
#include "imbrex/tile/cpu/gemm/pack_pairs.h"

namespace imbrex::tile::cpu {

struct Int8Words {
  static constexpr NumberFormat format = NumberFormat::int8;
  static constexpr Index steps = 4;

  template <Index Lines>
  using Packer = Int8Packer<Lines, Bytes::plain, void>;
  template <Index Lines>
  static constexpr Index first = Int8Block<Lines>::quads;

  static Index block_k(Index size_k) { return int8_block_k(size_k); }
  static Index count(Index size_k) { return int8_quads(size_k); }
};

struct BFloat16Words {
  static constexpr NumberFormat format = NumberFormat::bfloat16;
  static constexpr Index steps = 2;

  template <Index Lines>
  using Packer = PairPacker<Lines, format, PairOrder::by_step>;
  template <Index Lines>
  static constexpr Index first = offsetof(PairBlock<Lines>, pairs) / sizeof(float);

  static Index block_k(Index size_k) { return pair_block_k(size_k); }
  static Index count(Index size_k) { return ceil_div(size_k, steps); }
};

// A BlockProduct whose format and tile are known.
template <class Words, Index Rows, Index Columns>
struct WordProduct : BlockProduct {
  Index words() const { return Words::count(size_k); }  // Each line has so many.
  const float* a_words() const { return a + Words::template first<Rows>; }
  const float* b_words() const { return b + Words::template first<Columns>; }

  // Takes the instruction's sums for a vector of columns.
  void finish(Index row, Index column, Bits sums) const {
    if (row >= rows) return;
    const Floats before = load(bias_or_c.data + row * bias_or_c.row_stride + column);
    float* to = c.data + row * c.row_stride + column;
    if constexpr (Words::format == NumberFormat::int8) {
      const Floats scaled = to_floats(sums) * load(b + Int8Block<Columns>::steps + column);
      store(to, fma(scaled, a[Int8Block<Rows>::steps + row], before));
    } else {
      store(to, from_bits(sums) + before);
    }
  }
};

// The format's own packing, then zeros up to a multiple of `k_words`, and then `Arrange` on each run of them.
template <class Kernel, Index Lines, void (*Arrange)(float*)>
struct ArrangedPacker {
  using Words = typename Kernel::Words;
  static constexpr Packing plain = Words::template Packer<Lines>::packing();

  static constexpr Packing packing() { return {Lines, plain.group_lines, block_bytes, pack}; }

  static Index block_bytes(Index block_k) {
    return plain.block_bytes(round_up(block_k, Kernel::k_words * Words::steps));
  }

  static void pack(const PackedMatrix& packed, PackTask task, PackTask next, float* scratch) {
    plain.pack(packed, task, next, scratch);
    const Index count = Words::count(packed.k_of(task.block));
    for (Index line = task.lines.first; line < task.lines.end(); line += Lines) {
      float* words = reinterpret_cast<float*>(packed.at(line, task.block)) + Words::template first<Lines>;
      std::fill(words + count * Lines, words + round_up(count, Kernel::k_words) * Lines, 0.F);
      for (Index k = 0; k < count; k += Kernel::k_words) Arrange(words + k * Lines);
    }
  }
};

template <class Kernel>
using PackerOfA = ArrangedPacker<Kernel, Kernel::rows, Kernel::arrange_a>;
template <class Kernel>
using PackerOfB = ArrangedPacker<Kernel, Kernel::columns, Kernel::arrange_b>;

template <class Kernel>
BlockWalk<Kernel::rows, Kernel::columns> block_walk_of(Index block_k) {
  return {PackerOfA<Kernel>::block_bytes(block_k), PackerOfB<Kernel>::block_bytes(block_k)};
}

template <class Kernel>
void multiply_blocks(const PanelProduct& product, Prefetcher& prefetcher) {
  block_walk_of<Kernel>(product.block_k).run(product, [&](const BlockProduct& block) {
    Kernel::multiply({block}, prefetcher);
  });
}

template <class Kernel>
constexpr MicroKernel block_record() {
  return {Kernel::name,
          Kernel::Words::format,
          Kernel::Words::block_k,
          PackerOfA<Kernel>::packing(),
          PackerOfB<Kernel>::packing(),
          multiply_blocks<Kernel>,
          Kernel::is_supported,
          Kernel::pays};
}

}  // namespace imbrex::tile::cpu
