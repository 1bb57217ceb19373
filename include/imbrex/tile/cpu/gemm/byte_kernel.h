// Multiplies few rows of bytes by a weight in bytes. Each lane has one output, so no sum crosses lanes.
//
// A panel is `width` outputs. Its blocks are multiplied in their order, and each adds to sums of floats that stay in
// L1. So a result's bits do not depend on its lane, on the kernel, or on where the block came from.
//
// An atom is an instruction. It has `accumulate(sum, a, b)`, as in int8_kernel.h. It may also have the cheaper
// `accumulate_halves`, which keeps two sums of 16 bits in each lane, and `add_halves`, which widens them.
#pragma once

#include "imbrex/tile/cpu/gemm/byte_input.h"
#include "imbrex/tile/cpu/gemm/byte_panels.h"
#include "imbrex/tile/cpu/gemm/int8_kernel.h"
#include "imbrex/tile/cpu/gemm/quantized.h"

#ifdef IMBREX_NEON
#include "imbrex/tile/cpu/isa/sdot.h"
#endif

namespace imbrex::tile::cpu {

template <class Atom, class = void>
inline constexpr bool sums_in_halves = false;

template <class Atom>
inline constexpr bool sums_in_halves<Atom, decltype(void(Atom::add_halves(isa::Bits{})))> = true;

template <class Atom>
inline constexpr ByteUnit unit_of{sums_in_halves<Atom>, Atom::takes_unsigned_a};

template <class Atom, WeightBytes Weights>
void add_quad(isa::Bits& sum, isa::Bits weights, isa::Bits inputs) {
  if constexpr (!sums_in_halves<Atom>) {
    Atom::accumulate(sum, Atom::takes_unsigned_a ? weights : weights ^ 0x80808080U, inputs);
  } else if constexpr (block_fits_halves(Weights)) {
    Atom::accumulate_halves(sum, weights, inputs);  // They may wrap round on the way.
  } else {
    Atom::accumulate(sum, weights, inputs);
  }
}

// Returns `totals` plus a block's finished sums, at the scales of the weights and of the input.
template <class Atom, WeightBytes Weights>
Floats plus_scaled(Floats totals, isa::Bits sums, Floats weight_scales, Floats input_scale) {
  if constexpr (sums_in_halves<Atom> && block_fits_halves(Weights)) sums = Atom::add_halves(sums);
  return fma(to_floats(sums), weight_scales * input_scale, totals);
}

template <class Atom, WeightBytes Weights>
Floats plus_products(Floats totals, const Quads& weights, Floats scales, const InputBlock& input) {
  isa::Bits sum = Bits(input.offset).raw;
  unrolled<block_quads>([&](auto quad) { add_quad<Atom, Weights>(sum, weights[quad], Bits(input.quads[quad]).raw); });
  return plus_scaled<Atom, Weights>(totals, sum, scales, input.scale);
}

constexpr Index byte_tile_rows = 4;

// Adds one block's products to a panel's sums, which are a vector for each row. Each product waits for the one before
// it in its row, so several rows take turns.
template <class Atom, WeightBytes Weights>
IMBREX_FLATTEN void accumulate_block(const Quads& weights, Floats scales, const InputBlock* input, Index rows,
                                     float* sums) {
  const InputBlock* const end = input + rows;
  for (; end - input >= byte_tile_rows; input += byte_tile_rows, sums += byte_tile_rows * width) {
    isa::Bits tile[byte_tile_rows];
    unrolled<byte_tile_rows>([&](auto i) { tile[i] = Bits(input[i].offset).raw; });
    unrolled<block_quads * byte_tile_rows>([&](auto number) {
      const Index quad = number / byte_tile_rows, i = number % byte_tile_rows;
      add_quad<Atom, Weights>(tile[i], weights[quad], Bits(input[i].quads[quad]).raw);
    });
    unrolled<byte_tile_rows>([&](auto i) {
      store(sums + i * width, plus_scaled<Atom, Weights>(load(sums + i * width), tile[i], scales, input[i].scale));
    });
  }
  for (; input != end; ++input, sums += width)
    store(sums, plus_products<Atom, Weights>(load(sums), weights, scales, *input));
}

// Multiplies the rows from `first_row` on. A block of the panel stays in registers while they pass by.
template <class Atom, WeightBytes Weights>
IMBREX_FLATTEN void multiply_byte_panel(const BytePanels weight, Index panel, const InputBytes input, Index first_row,
                                        float* sums) {
  const Index rows = input.all_rows();
  const InputBlock* inputs = input.data + first_row;
  for (Index block = panel * input.blocks, end = block + input.blocks; block < end; ++block, inputs += rows) {
    weight.prefetch_after(block);
    Quads quads;
    unrolled<block_quads>([&](auto i) { quads[i] = weight.quad(block, i); });
    accumulate_block<Atom, Weights>(quads, load(weight.scales(block)), inputs, rows - first_row,
                                    sums + first_row * width);
  }
}

// Multiplies two panels that are `apart` from each other, by as many rows as fill whole register tiles. That saves half
// of the input's broadcasts, which counts once arithmetic sets the pace.
template <class Atom, WeightBytes Weights>
IMBREX_FLATTEN void multiply_byte_tiles(const BytePanels weight, Index panel, Index apart, const InputBytes input,
                                        float* sums) {
  const Index rows = input.all_rows(), tiled_rows = rows / byte_tile_rows * byte_tile_rows;
  for (Index step = 0; step < input.blocks; ++step) {
    const Index blocks[] = {panel * input.blocks + step, (panel + apart) * input.blocks + step};
    const Floats scales[] = {load(weight.scales(blocks[0])), load(weight.scales(blocks[1]))};
    unrolled<2>([&](auto j) { weight.prefetch_after(blocks[j]); });
    float* totals = sums;
    for (const InputBlock *x = input.at(step), *end = x + tiled_rows; x != end; x += byte_tile_rows) {
      // Sixteen registers cannot keep both blocks, so GCC would copy them to the stack if it knew that they stay.
      if constexpr (2 * (block_quads + byte_tile_rows) > Index{micro_rows} * micro_vectors)
        asm volatile("" ::: "memory");
      isa::Bits tile[byte_tile_rows][2];
      unrolled<byte_tile_rows>([&](auto i) { tile[i][0] = tile[i][1] = Bits(x[i].offset).raw; });
#pragma GCC unroll 8
      for (Index quad = 0; quad < block_quads; ++quad) {
        const isa::Bits weights[] = {weight.quad(blocks[0], quad), weight.quad(blocks[1], quad)};
        unrolled<byte_tile_rows>([&](auto i) {
          const Bits inputs = x[i].quads[quad];
          add_quad<Atom, Weights>(tile[i][0], weights[0], inputs.raw);
          add_quad<Atom, Weights>(tile[i][1], weights[1], inputs.raw);
        });
      }
      unrolled<2 * byte_tile_rows>([&](auto number) {
        const Index i = number / 2, j = number % 2;
        float* to = totals + (j * apart * rows + i) * width;
        store(to, plus_scaled<Atom, Weights>(load(to), tile[i][j], scales[j], x[i].scale));
      });
      totals += byte_tile_rows * width;
    }
  }
}

// A tile has a panel from each half, so that the streams go on from one tile to the next.
template <class Atom, WeightBytes Weights>
void multiply_byte_panels(const BytePanels weight, Span panels, const InputBytes input, float* sums) {
  const Index rows = input.all_rows(), tiled_rows = rows / byte_tile_rows * byte_tile_rows;
  const Index half = tiled_rows > 0 ? panels.count / 2 : 0;
  const auto multiply_rest = [&](Index panel, Index first_row) {
    if (first_row < rows)
      multiply_byte_panel<Atom, Weights>(weight, panels.first + panel, input, first_row, sums + panel * rows * width);
  };
  for (Index panel = 0; panel < half; ++panel) {
    multiply_byte_tiles<Atom, Weights>(weight, panels.first + panel, half, input, sums + panel * rows * width);
    multiply_rest(panel, tiled_rows);
    multiply_rest(half + panel, tiled_rows);
  }
  for (Index panel = 2 * half; panel < panels.count; ++panel) multiply_rest(panel, 0);
}

// Multiplies `count` panels, each of which starts one row after the last. A single row of 4-bit codes is bound by the
// number of instructions and not by memory, so it has a loop of its own.
template <class Atom, class Lanes>
void multiply_lanes(Lanes lanes, Index count, const InputBytes input, float* sums) {
  constexpr WeightBytes weights = Lanes::bytes;
  const Index rows = input.all_rows();
  const InputBlock* const end = input.at(input.blocks);
  lanes.rows().prefetch_start();
  for (; count > 0 && Lanes::block_bytes < byte_block && rows == 1; --count, sums += width) {
    Floats total = load(sums);
    for (const InputBlock* inputs = input.data; inputs != end; ++inputs) {
      Quads quads;
      lanes.rows().prefetch_ahead();
      const Floats scales = lanes.next(quads);
      total = plus_products<Atom, weights>(total, quads, scales, *inputs);
    }
    store(sums, total);
  }
  for (; count > 0; --count, sums += rows * width) {
    for (const InputBlock* inputs = input.data; inputs != end; inputs += rows) {
      Quads quads;
      lanes.rows().prefetch_ahead();
      const Floats scales = lanes.next(quads);
      accumulate_block<Atom, weights>(quads, scales, inputs, rows, sums);
    }
  }
}

template <class Atom, int BitCount>
IMBREX_FLATTEN void multiply_codes(const std::uint8_t* first, Index stride, Index count, const InputBytes input,
                                   float* sums) {
  multiply_lanes<Atom>(QuantizedLanes<BitCount>(first, stride), count, input, sums);
}

// The first lane takes the rows of `run`, and each other lane those that come `apart` later.
template <class Atom>
IMBREX_FLATTEN void multiply_paired_codes(const QuantizedMatrix& matrix, Span run, Index apart, const InputBytes input,
                                          float* sums) {
  ScaleSquare scales;
  const std::uint8_t* codes = matrix.block(run.first * matrix.blocks);
  multiply_lanes<Atom>(PairedLanes(matrix, codes, run.first, apart, scales), run.count, input, sums);
}

// The kernels of one atom. Each adds to sums that lie by panel, then by row, then by lane.
struct ByteKernel {
  const char* name;
  ByteUnit unit;
  bool (*is_supported)();
  bool (*pays)();
  void (*panels)(BytePanels weight, Span panels, InputBytes input, float* sums);
  void (*eight_bit_panels)(BytePanels weight, Span panels, InputBytes input, float* sums);
  void (*rounded)(const Quads& quads, Floats scales, const InputBlock* input, Index rows, float* sums);
  void (*eight_bits)(const std::uint8_t* first, Index stride, Index count, InputBytes input, float* sums);
  void (*four_bits)(const std::uint8_t* first, Index stride, Index count, InputBytes input, float* sums);
  void (*paired_codes)(const QuantizedMatrix& matrix, Span run, Index apart, InputBytes input, float* sums);
};

template <class... Atoms>
constexpr auto byte_kernels_of(List<Atoms...> /*atoms*/) {
  return std::array{ByteKernel{Atoms::name, unit_of<Atoms>, Atoms::is_supported, Atoms::pays,
                               multiply_byte_panels<Atoms, WeightBytes::rotated>, multiply_byte_panels < Atoms,
                               sums_in_halves<Atoms> ? WeightBytes::eight_bits : WeightBytes::rotated >,
                               accumulate_block<Atoms, WeightBytes::rotated>, multiply_codes<Atoms, 8>,
                               multiply_codes<Atoms, 4>, multiply_paired_codes<Atoms>}...};
}

// The fastest comes first.
inline constexpr auto byte_kernels = byte_kernels_of(Joined<isa::FewRowsAtoms, List<EmulatedQuads>>{});

// Compares one block of a quantised panel, in both widths, with plain arithmetic.
inline bool passes_self_test(const ByteKernel& kernel) {
  alignas(64) float x[byte_block], weights[byte_block], sums[width];
  std::uint8_t blocks[width * QuantizedMatrix::block_bytes(8)];
  for (Index k = 0; k < byte_block; ++k) x[k] = static_cast<float>(k * k % 23 - 11);
  for (const int bits : {8, 4}) {
    const Index bytes = QuantizedMatrix::block_bytes(bits);
    for (Index i = 0; i < width * bytes; ++i) blocks[i] = i % bytes == bytes - 1 ? 0x3f : (i * i + 7 * i) % 251;
    InputBlock rounded{};
    const InputBytes input{&rounded, 1, 1, 1};
    round_input(kernel.unit, bits == 4 ? WeightBytes::four_bits : WeightBytes::eight_bits, x, {0, 1}, input);
    std::fill_n(sums, width, 0.F);
    (bits == 4 ? kernel.four_bits : kernel.eight_bits)(blocks, bytes, 1, input, sums);
    for (Index lane = 0; lane < width; ++lane) {
      decode_blocks({blocks, width, 1, bits}, {lane, 1}, weights);
      float exact = 0, size = 0;
      for (Index k = 0; k < byte_block; ++k) exact += x[k] * weights[k], size += std::abs(x[k] * weights[k]);
      if (!(std::abs(sums[lane] - exact) <= 0.02F * size)) return false;
    }
  }
  return true;
}

// Returns the first that is supported and sound, or null. Unless it is `Forced`, it must also pay.
template <bool Forced>
const ByteKernel* choose_byte_kernel() {
  static const ByteKernel* const chosen = []() -> const ByteKernel* {
    for (const ByteKernel& kernel : byte_kernels) {
      if (kernel.is_supported() && (Forced || kernel.pays()) && passes_self_test(kernel)) return &kernel;
    }
    return nullptr;
  }();
  return chosen;
}

inline const ByteKernel* byte_kernel_for(const Context& context) {
  return context.forces_int8 ? choose_byte_kernel<true>() : choose_byte_kernel<false>();
}

}  // namespace imbrex::tile::cpu
