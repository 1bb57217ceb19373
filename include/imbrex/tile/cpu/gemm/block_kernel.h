// Makes the record of a kernel that multiplies one block of K into a whole tile, in int8 or in bfloat16.
//
// Packing leaves a block as words of four bytes, each with some steps of K of one line, and adjacent lines side by
// side. An instruction that wants another order gets it while the block is still in L1.
//
// A kernel has a `name`, `is_supported()`, `pays()`, its `Words`, its `rows` and `columns`, the `k_words` that it
// takes at a time, `arrange_a` and `arrange_b` for that many, and `multiply(block, prefetcher)`.
#pragma once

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
  static Index count(Index block_k, Index /*k_left*/) { return block_k / steps; }
};

struct BFloat16Words {
  static constexpr NumberFormat format = NumberFormat::bfloat16;
  static constexpr Index steps = 2;

  template <Index Lines>
  using Packer = PairPacker<Lines>;
  template <Index Lines>
  static constexpr Index first = offsetof(PairBlock<Lines>, pairs) / sizeof(float);

  static Index block_k(Index /*size_k*/) { return scale_k; }
  static Index count(Index block_k, Index k_left) { return ceil_div(std::min(block_k, k_left), steps); }
};

// c = a b + bias or C, for a whole tile.
template <class Words, Index Rows, Index Columns>
struct BlockProduct {
  const float *a, *b;  // their blocks
  Index words;         // of each line
  Matrix<float> c;
  Matrix<const float> bias_or_c;

  const float* a_words() const { return a + Words::template first<Rows>; }
  const float* b_words() const { return b + Words::template first<Columns>; }

  // Takes the instruction's sums for a vector of columns.
  void finish(Index row, Index column, Bits sums) const {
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
    const Index count = Words::count(packed.block_k, packed.k_of(task.block));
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

// A tile's totals stay in L1 from block to block, since the rows of C may all fall into one set of the cache.
template <class Kernel>
void multiply_blocks(const PanelProduct& product, Prefetcher& prefetcher) {
  constexpr Index columns = Kernel::columns;
  alignas(64) static constexpr float zeros[columns] = {};
  alignas(64) float buffer[Kernel::rows * columns];
  const Matrix<float> totals{buffer, columns, 1};
  const Index block_k = product.block_k;
  for (Index tile = 0; tile < product.tiles; ++tile) {
    const char *a = product.a, *b = product.b + tile * product.b_panel_bytes;
    Matrix<const float> bias_or_c{zeros, 0, 1};
    if (product.bias_or_c.data != nullptr) bias_or_c = product.bias_or_c.from(0, tile * columns);
    for (Index left = product.size_k; left > 0; left -= block_k) {
      const Matrix<float> c = left > block_k ? totals : product.c.from(0, tile * columns);
      Kernel::multiply({reinterpret_cast<const float*>(a), reinterpret_cast<const float*>(b),
                        Kernel::Words::count(block_k, left), c, bias_or_c},
                       prefetcher);
      bias_or_c = totals;
      a += PackerOfA<Kernel>::block_bytes(block_k);
      b += PackerOfB<Kernel>::block_bytes(block_k);
    }
  }
}

template <class Kernel>
constexpr MicroKernel block_record(void (*enter)() = nullptr, void (*leave)() = nullptr) {
  return {Kernel::name,
          Kernel::Words::format,
          Kernel::Words::block_k,
          PackerOfA<Kernel>::packing(),
          PackerOfB<Kernel>::packing(),
          multiply_blocks<Kernel>,
          Kernel::is_supported,
          Kernel::pays,
          enter,
          leave};
}

}  // namespace imbrex::tile::cpu
