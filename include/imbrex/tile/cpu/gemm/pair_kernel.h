// The register tile for instructions that multiply pairs of 16-bit numbers: two steps of K in each lane.
//
// A unit is such an instruction: its `name`, `is_supported()`, `pays()` and `accumulate(sum, a, b)`.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/gemm/pack_pairs.h"

namespace imbrex::tile::cpu {

struct PairProduct {
  const PairBlock<micro_rows>* a;
  const PairBlock<panel_columns>* b;
  Matrix<float> c;
  Index size_k;
  Matrix<const float> bias_or_c;
};

// One whole tile, for one block of K.
template <class Atom, NumberFormat Format>
IMBREX_FLATTEN void pair_kernel(const PairProduct& product, Prefetcher& prefetcher) {
  constexpr Index unroll = pair_k_step / 2;
  const float* a = product.a->pairs;
  const float* b = product.b->pairs;
  isa::Bits sums[micro_rows][micro_vectors];
  unrolled<micro_rows>([&](auto i) { unrolled<micro_vectors>([&](auto j) { sums[i][j] = isa::Bits{}; }); });

  Prefetcher::Run run = prefetcher.resume();
  for (Index left = product.size_k; left > 0; left -= pair_k_step) {
    prefetcher.step(run);
    unrolled<unroll>([&](auto /*number*/) {
      isa::Bits columns[micro_vectors];  // NOLINT(misc-const-correctness)
      unrolled<micro_vectors>([&](auto j) { columns[j] = to_bits(load(b + j * width)).raw; });
      unrolled<micro_rows>([&](auto i) {
        std::uint32_t pair = 0;
        std::memcpy(&pair, a + i, sizeof pair);
        const Bits element = pair;
        unrolled<micro_vectors>([&](auto j) { Atom::accumulate(sums[i][j], element.raw, columns[j]); });
      });
      unrolled<micro_vectors>([&](auto j) { isa::keep_alive(from_bits(Bits(columns[j])).raw); });
      a += micro_rows;
      b += panel_columns;
    });
  }
  prefetcher.pause(run);

  Matrix<float> c = product.c;
  Matrix<const float> bias_or_c = product.bias_or_c;
  unrolled<micro_rows>([&](auto i) {
    const Floats row_step = product.a->steps[i];
    unrolled<micro_vectors>([&](auto j) {
      const Floats scaled = (Format == NumberFormat::int16 ? to_floats(sums[i][j]) : from_bits(Bits(sums[i][j]))) *
                            load(product.b->steps + j * width);
      store(c.data + j * width, fma(scaled, row_step, load(bias_or_c.data + j * width)));
    });
    c.data += c.row_stride;
    bias_or_c.data += bias_or_c.row_stride;
    hide(c.data);
    hide(bias_or_c.data);
  });
}

template <class Atom, NumberFormat Format>
IMBREX_FLATTEN void multiply_pairs(const PanelProduct& product, Prefetcher& prefetcher) {
  alignas(64) static constexpr float zeros[panel_columns] = {};
  for (Index tile = 0; tile < product.tiles; ++tile) {
    const Matrix<float> c = product.c.from(0, tile * panel_columns);
    PairProduct block{reinterpret_cast<const PairBlock<micro_rows>*>(product.a),
                      reinterpret_cast<const PairBlock<panel_columns>*>(product.b + tile * product.b_panel_bytes),
                      c,
                      0,
                      {zeros, 0, 1}};
    if (product.bias_or_c.data != nullptr) block.bias_or_c = product.bias_or_c.from(0, tile * panel_columns);
    for (Index left = product.size_k; left > 0; left -= scale_k, ++block.a, ++block.b) {
      block.size_k = std::min(left, scale_k);
      pair_kernel<Atom, Format>(block, prefetcher);
      block.bias_or_c = c;
    }
  }
}

template <class Atom, NumberFormat Format>
constexpr MicroKernel pair_record() {
  return {Atom::name,
          Format,
          [](Index /*size_k*/) { return scale_k; },
          PairPacker<micro_rows>::packing(),
          PairPacker<panel_columns>::packing(),
          multiply_pairs<Atom, Format>,
          Atom::is_supported,
          Atom::pays};
}

}  // namespace imbrex::tile::cpu
