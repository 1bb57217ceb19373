// The register tile for instructions that add the products of four pairs of bytes to each lane.
//
// A unit is such an instruction: its `name`, `is_supported()`, `pays()`, `accumulate(sum, a, b)`, and whether it
// `takes_unsigned_a`.
#pragma once

#include "imbrex/tile/cpu/gemm/block_walk.h"
#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/gemm/pack_int8.h"

namespace imbrex::tile::cpu {

// A panel of A is one vector of lines, as packing makes them. It is multiplied `isa::int8_rows` at a time.
constexpr Index int8_panel_rows = std::max(width, isa::int8_rows),
                int8_panel_columns = Index{isa::int8_vectors} * width;

// Multiplies `isa::int8_rows` rows of a block, from `first_row` on.
template <class Atom>
IMBREX_FLATTEN void int8_kernel(const BlockProduct& block, Index first_row, Prefetcher& prefetcher) {
  const float *a = block.a + first_row, *b = block.b;
  constexpr Index rows = isa::int8_rows, vectors = isa::int8_vectors, unroll = 2;
  // One line is fetched for every 24 products, or 12 cycles. At half that rate, a K of 192 outruns the fetching of C.
  constexpr Index prefetches = ceil_div(unroll * rows * vectors, 24);
  using A = Int8Block<int8_panel_rows>;
  using B = Int8Block<int8_panel_columns>;
  isa::Bits sums[rows][vectors];
  unrolled<vectors>([&](auto j) {
    const Bits offset = to_bits(load(b + B::offsets + j * width));
    unrolled<rows>([&](auto i) { sums[i][j] = offset.raw; });
  });

  const float *a_quads = a + A::quads, *b_quads = b + B::quads;
  Prefetcher::Run run = prefetcher.resume();
  const float* const end = a_quads + int8_quads(block.size_k) * int8_panel_rows;
  while (a_quads != end) {
    unrolled<prefetches>([&](auto /*number*/) { prefetcher.step(run); });
    unrolled<unroll>([&](auto /*number*/) {
      isa::Bits columns[vectors];  // NOLINT(misc-const-correctness)
      unrolled<vectors>([&](auto j) { columns[j] = to_bits(load(b_quads + j * width)).raw; });
      unrolled<rows>([&](auto i) {
        std::uint32_t quad = 0;
        std::memcpy(&quad, a_quads + i, sizeof quad);
        const Bits element = quad;
        unrolled<vectors>([&](auto j) { Atom::accumulate(sums[i][j], element.raw, columns[j]); });
      });
      a_quads += int8_panel_rows;
      b_quads += int8_panel_columns;
    });
  }
  prefetcher.pause(run);

  Matrix<float> c = block.c.from(first_row, 0);
  Matrix<const float> bias_or_c = block.bias_or_c.from(first_row, 0);
  Floats column_steps[vectors];  // NOLINT(misc-const-correctness)
  unrolled<vectors>([&](auto j) { column_steps[j] = load(b + B::steps + j * width); });
  unrolled<rows>([&](auto i) {
    if (first_row + i >= block.rows) return;
    const Floats row_step = a[A::steps + i];
    unrolled<vectors>([&](auto j) {
      store(c.data + j * width,
            fma(to_floats(sums[i][j]) * column_steps[j], row_step, load(bias_or_c.data + j * width)));
    });
    c.data += c.row_stride;
    bias_or_c.data += bias_or_c.row_stride;
    hide(c.data);
    hide(bias_or_c.data);
  });
}

template <class Atom>
IMBREX_FLATTEN void multiply_int8(const PanelProduct& product, Prefetcher& prefetcher) {
  constexpr Index rows = int8_panel_rows, columns = int8_panel_columns;
  const Index block_k = product.block_k;
  BlockWalk<rows, columns> walk(Int8Block<rows>::bytes(block_k), Int8Block<columns>::bytes(block_k));
  walk.run(product, [&](const BlockProduct& block) {
#pragma GCC unroll 1
    for (Index row = 0; row < block.rows; row += isa::int8_rows) int8_kernel<Atom>(block, row, prefetcher);
  });
}

template <class Atom>
constexpr MicroKernel int8_record() {
  using A = Int8Packer<int8_panel_rows, Atom::takes_unsigned_a ? Bytes::shifted : Bytes::plain, void>;
  using B = Int8Packer<int8_panel_columns, Atom::takes_unsigned_a ? Bytes::with_offsets : Bytes::plain, Atom>;
  return {Atom::name,   NumberFormat::int8,  int8_block_k,       A::packing(),
          B::packing(), multiply_int8<Atom>, Atom::is_supported, Atom::pays};
}

// The same sums in ordinary instructions, so that any processor can round as the others do.
struct EmulatedQuads {
  static constexpr const char* name = "emulated int8";
  static constexpr bool takes_unsigned_a = true;
  static bool is_supported() { return true; }
  static bool pays() { return false; }

  static void accumulate(isa::Bits& sum, isa::Bits a, isa::Bits b) {
    unrolled<4>([&](auto i) {
      const Mask::Raw signed_byte = reinterpret_cast<Mask::Raw>(b << (24 - 8 * int{i})) >> 24;
      sum += (a >> 8 * int{i} & 0xffU) * reinterpret_cast<isa::Bits>(signed_byte);
    });
  }
};

}  // namespace imbrex::tile::cpu
