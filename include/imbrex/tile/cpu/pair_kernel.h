// The register tile for instructions that multiply pairs of 16-bit numbers: two steps of K in each lane.
//
// A unit is such an instruction: its `name`, `is_supported()`, `pays()` and `accumulate(sum, a, b)`.
#pragma once

#include "imbrex/tile/cpu/micro_kernel.h"
#include "imbrex/tile/cpu/pack_pairs.h"

namespace imbrex::tile::cpu {

struct PairProduct {
  const PairBlock<micro_rows>* a;
  const PairBlock<panel_columns>* b;
  Matrix<float> c;
  Index depth;
  Matrix<const float> addend;
};

// One whole tile, for one block of K.
template <class Unit, NumberFormat Format>
IMBREX_FLATTEN void pair_kernel(const PairProduct& product, Lookahead& lookahead) {
  constexpr Index unroll = pair_depth_step / 2;
  const float* a = product.a->pairs;
  const float* b = product.b->pairs;
  isa::Bits sums[micro_rows][micro_vectors];
  unrolled<micro_rows>([&](auto i) { unrolled<micro_vectors>([&](auto j) { sums[i][j] = isa::Bits{}; }); });

  Lookahead::Run run = lookahead.resume();
  for (Index left = product.depth; left > 0; left -= pair_depth_step) {
    lookahead.step(run);
    unrolled<unroll>([&](auto /*number*/) {
      isa::Bits columns[micro_vectors];  // NOLINT(misc-const-correctness)
      unrolled<micro_vectors>([&](auto j) { columns[j] = to_bits(load(b + j * width)).raw; });
      unrolled<micro_rows>([&](auto i) {
        std::uint32_t pair = 0;
        std::memcpy(&pair, a + i, sizeof pair);
        const Bits element = pair;
        unrolled<micro_vectors>([&](auto j) { Unit::accumulate(sums[i][j], element.raw, columns[j]); });
      });
      unrolled<micro_vectors>([&](auto j) { isa::keep_alive(from_bits(Bits(columns[j])).raw); });
      a += micro_rows;
      b += panel_columns;
    });
  }
  lookahead.pause(run);

  Matrix<float> c = product.c;
  Matrix<const float> addend = product.addend;
  unrolled<micro_rows>([&](auto i) {
    const Floats row_step = product.a->steps[i];
    unrolled<micro_vectors>([&](auto j) {
      const Floats scaled = (Format == NumberFormat::int16 ? to_floats(sums[i][j]) : from_bits(Bits(sums[i][j]))) *
                            load(product.b->steps + j * width);
      store(c.data + j * width, fma(scaled, row_step, load(addend.data + j * width)));
    });
    c.data += c.row_stride;
    addend.data += addend.row_stride;
    hide(c.data);
    hide(addend.data);
  });
}

template <class Unit, NumberFormat Format>
IMBREX_FLATTEN void multiply_pairs(const PanelProduct& product, Lookahead& lookahead) {
  alignas(64) static constexpr float zeros[panel_columns] = {};
  for (Index tile = 0; tile < product.tiles; ++tile) {
    const Matrix<float> c = product.c.from(0, tile * panel_columns);
    PairProduct block{reinterpret_cast<const PairBlock<micro_rows>*>(product.a),
                      reinterpret_cast<const PairBlock<panel_columns>*>(product.b + tile * product.b_panel_bytes),
                      c,
                      0,
                      {zeros, 0, 1}};
    if (product.addend.data != nullptr) block.addend = product.addend.from(0, tile * panel_columns);
    for (Index left = product.depth; left > 0; left -= scale_depth, ++block.a, ++block.b) {
      block.depth = std::min(left, scale_depth);
      pair_kernel<Unit, Format>(block, lookahead);
      block.addend = c;
    }
  }
}

template <class Unit, NumberFormat Format>
constexpr MicroKernel pair_record() {
  return {Unit::name,
          Format,
          [](Index /*depth*/) { return scale_depth; },
          PairPacker<micro_rows>::packing(),
          PairPacker<panel_columns>::packing(),
          multiply_pairs<Unit, Format>,
          Unit::is_supported,
          Unit::pays};
}

}  // namespace imbrex::tile::cpu
