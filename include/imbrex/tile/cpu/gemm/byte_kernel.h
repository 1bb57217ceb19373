// Multiplies few rows of bytes by a weight in bytes. Each lane has one output, so no sum crosses lanes.
//
// A panel is `width` outputs. One block of it stays in registers while the rows pass by, and their sums stay in L1. So
// one kernel serves any number of rows, and a result's bits do not depend on its lane or on where the block came from.
//
// An atom is an instruction. It either has `accumulate(sum, a, b)`, as in int8_kernel.h, or has `multiply_pairs(a, b)`,
// which gives two sums of 16 bits in each lane, `add_halves`, which widens them, and `settled`.
#pragma once

#include "imbrex/tile/cpu/gemm/byte_input.h"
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
isa::Bits sum_of_products(const Quads& weights, const InputBlock& input) {
  isa::Bits sum = Bits(input.offset).raw;
  unrolled<block_quads>([&](auto quad) {
    const isa::Bits inputs = Bits(input.quads[quad]).raw;
    if constexpr (!sums_in_halves<Atom>) {
      Atom::accumulate(sum, Atom::takes_unsigned_a ? weights[quad] : weights[quad] ^ 0x80808080U, inputs);
    } else if constexpr (block_fits_halves(Weights)) {  // The halves may wrap round on the way.
      sum = reinterpret_cast<isa::Bits>(reinterpret_cast<detail::Halves>(sum) +
                                        reinterpret_cast<detail::Halves>(Atom::multiply_pairs(weights[quad], inputs)));
    } else {
      sum += Atom::add_halves(Atom::multiply_pairs(weights[quad], inputs));
    }
  });
  if constexpr (sums_in_halves<Atom> && block_fits_halves(Weights)) sum = Atom::add_halves(sum);
  return sum;
}

template <class Atom, WeightBytes Weights>
Floats plus_products(Floats sums, const Quads& weights, Floats scales, const InputBlock& input) {
  return fma(to_floats(sum_of_products<Atom, Weights>(weights, input)), scales * input.scale, sums);
}

// Adds one block's products to a panel's sums, which are a vector for each row.
template <class Atom, WeightBytes Weights>
IMBREX_FLATTEN void accumulate_block(const Quads& weights, Floats scales, const InputBlock* input, Index rows,
                                     float* sums) {
  for (const InputBlock* end = input + rows; input != end; ++input, sums += width)
    store(sums, plus_products<Atom, Weights>(load(sums), weights, scales, *input));
}

// A float weight's panels, rounded and kept. Each block is spread over four planes, with its scales in a fifth, because
// a core reads several streams faster than one.
class BytePanels {
 public:
  static constexpr Index planes = 4, plane_quads = block_quads / planes;

  static Index bytes(Index count) { return planes * plane_bytes(count) + count * width * Index{sizeof(BFloat16)}; }

  // It holds `count` blocks, panel after panel.
  BytePanels(void* memory, Index count) : data_(static_cast<char*>(memory)), plane_bytes_(plane_bytes(count)) {}

  isa::Bits* quads(Index block, Index plane) const {
    return reinterpret_cast<isa::Bits*>(data_ + plane * plane_bytes_) + block * plane_quads;
  }
  BFloat16* scales(Index block) const {
    return reinterpret_cast<BFloat16*>(data_ + planes * plane_bytes_) + block * width;
  }

  // Gives a block and returns its scales. It also asks for the blocks that follow.
  Floats read(Index block, Quads& to) const {
    constexpr Index blocks_ahead = 384 / (plane_quads * sizeof(isa::Bits));
    unrolled<block_quads>([&](auto i) {
      const isa::Bits* from = quads(block, i / plane_quads) + i % plane_quads;
      if (i % plane_quads * sizeof(isa::Bits) % 64 == 0) prefetch(from, blocks_ahead * plane_quads);
      to[i] = *from;
    });
    prefetch(scales(block), 16 * width);
    return load(scales(block));
  }

  void write(Index block, const Quads& from, Floats scale) const {
    unrolled<block_quads>([&](auto i) { quads(block, i / plane_quads)[i % plane_quads] = from[i]; });
    isa::store_shorts(scales(block), (to_bits(scale) >> 16).raw);
  }

 private:
  // The planes fall into different sets of the caches.
  static Index plane_bytes(Index count) { return round_up(count * plane_quads * Index{sizeof(isa::Bits)}, 1024) | 512; }

  char* data_;
  Index plane_bytes_;
};

// Many rows are bound by arithmetic, so a register tile shares each broadcast of the input between two panels.
constexpr Index byte_tile_rows = 4, byte_tile_panels = 2, fewest_rows_in_tiles = 17;

// Does what `accumulate_block` does for a tile, with an atom that sums in halves. Each panel has sums for `rows` rows.
template <class Atom>
IMBREX_DISSOLVE void accumulate_tile(const Quads* weights, const Floats* scales, const InputBlock* input, Index rows,
                                     float* sums) {
  hide(weights), hide(scales);  // or the compiler would load them all before the loop, and spill them
  const auto each = [](auto visit) {
    unrolled<byte_tile_rows>([&](auto i) { unrolled<byte_tile_panels>([&](auto j) { visit(i, j); }); });
  };
  detail::Halves halves[byte_tile_rows][byte_tile_panels];
  each([&](auto i, auto j) { halves[i][j] = reinterpret_cast<detail::Halves>(Bits(input[i].offset).raw); });
  unrolled<block_quads>([&](auto quad) {
    isa::Bits columns[byte_tile_panels];  // NOLINT(misc-const-correctness)
    unrolled<byte_tile_panels>([&](auto j) { columns[j] = weights[j][quad]; });
    unrolled<byte_tile_rows>([&](auto i) {
      const isa::Bits inputs = Bits(input[i].quads[quad]).raw;
      unrolled<byte_tile_panels>([&](auto j) {
        const isa::Bits products = Atom::multiply_pairs(columns[j], inputs);
        halves[i][j] = Atom::settled(halves[i][j] + reinterpret_cast<detail::Halves>(products));
      });
    });
  });
  each([&](auto i, auto j) {
    float* to = sums + (j * rows + i) * width;
    const Floats sum = to_floats(Atom::add_halves(reinterpret_cast<isa::Bits>(halves[i][j])));
    store(to, fma(sum, scales[j] * input[i].scale, load(to)));
  });
}

// Multiplies the panels of one tile, from `panel` on. The results have the bits of single panels.
template <class Atom>
[[gnu::noinline]] IMBREX_FLATTEN void multiply_in_tiles(const BytePanels weight, Index panel, const InputBytes input,
                                                        float* sums) {
  const Index rows = input.all_rows(), whole = rows / byte_tile_rows * byte_tile_rows;
  for (Index place = 0; place < input.blocks; ++place) {
    Quads quads[byte_tile_panels];
    Floats scales[byte_tile_panels];
    unrolled<byte_tile_panels>([&](auto j) { scales[j] = weight.read((panel + j) * input.blocks + place, quads[j]); });
    const InputBlock* inputs = input.at(place);
    for (Index row = 0; row < whole; row += byte_tile_rows)
      accumulate_tile<Atom>(quads, scales, inputs + row, rows, sums + row * width);
    for (Index j = 0; whole < rows && j < byte_tile_panels; ++j) {
      accumulate_block<Atom, WeightBytes::rotated>(quads[j], scales[j], inputs + whole, rows - whole,
                                                   sums + (j * rows + whole) * width);
    }
  }
}

// It also serves 4-bit codes that have been laid out in panels, since their blocks fit halves too.
template <class Atom>
IMBREX_FLATTEN void multiply_kept(const BytePanels weight, Span panels, const InputBytes input, float* sums) {
  const Index rows = input.all_rows();
  if constexpr (sums_in_halves<Atom>) {
    for (; rows >= fewest_rows_in_tiles && panels.count >= byte_tile_panels; sums += byte_tile_panels * rows * width) {
      multiply_in_tiles<Atom>(weight, panels.first, input, sums);
      panels = {panels.first + byte_tile_panels, panels.count - byte_tile_panels};
    }
  }
  for (Index block = panels.first * input.blocks, end = panels.end() * input.blocks; block < end;
       sums += rows * width) {
    for (const InputBlock *inputs = input.data, *last = input.at(input.blocks); inputs != last;
         inputs += rows, ++block) {
      Quads quads;
      const Floats scales = weight.read(block, quads);
      accumulate_block<Atom, WeightBytes::rotated>(quads, scales, inputs, rows, sums);
    }
  }
}

// Reads a panel of a quantised weight where it lies. Lane i has the row that starts `i * stride` bytes on.
template <int BitCount>
class QuantizedLanes {
 public:
  static constexpr WeightBytes bytes = BitCount == 4 ? WeightBytes::four_bits : WeightBytes::eight_bits;

  QuantizedLanes(const std::uint8_t* first, Index stride) : stride_(stride) {
    unrolled<4>([&](auto i) { rows_[i] = first + i * stride; });
  }

  // Gives the next block, and returns its scales. A scale is the upper half of a block's last four bytes.
  Floats next(Quads& quads) {
    read(block_bytes - 16, quads);
    const Floats scales = from_bits(Bits(quads[3]) & 0xffff0000U);
    read(0, quads);
    if constexpr (BitCount == 8) {
      read(16, quads + 4);
    } else {
      unrolled<4>([&](auto i) {
        quads[4 + i] = isa::look_up_bytes(levels_, quads[i] >> 4 & 0x0f0f0f0fU);
        quads[i] = isa::look_up_bytes(levels_, quads[i] & 0x0f0f0f0fU);
      });
    }
    unrolled<4>([&](auto i) {
      rows_[i] += block_bytes;
      hide(rows_[i]);
    });
    return scales;
  }

 private:
  static constexpr Index block_bytes = QuantizedMatrix::block_bytes(BitCount);

  // Gives four quads, from 16 bytes of each row.
  void read(Index offset, isa::Bits* quads) const {
    Floats rows[4];
    unrolled<4>([&](auto i) { rows[i] = from_bits(Bits(isa::load_groups(rows_[i] + offset, 4 * stride_))); });
    const Floats low02 = shuffle<Zip<0>>(rows[0], rows[2]), high02 = shuffle<Zip<1>>(rows[0], rows[2]);
    const Floats low13 = shuffle<Zip<0>>(rows[1], rows[3]), high13 = shuffle<Zip<1>>(rows[1], rows[3]);
    quads[0] = to_bits(shuffle<Zip<0>>(low02, low13)).raw;
    quads[1] = to_bits(shuffle<Zip<1>>(low02, low13)).raw;
    quads[2] = to_bits(shuffle<Zip<0>>(high02, high13)).raw;
    quads[3] = to_bits(shuffle<Zip<1>>(high02, high13)).raw;
  }

  const std::uint8_t* rows_[4];
  Index stride_;
  isa::Bits levels_ = isa::load_groups(four_bit_bytes, 0);
};

// Multiplies `count` panels, each of which starts one row after the last. A single row of 4-bit codes is bound by the
// number of instructions and not by memory, so it has a loop of its own.
template <class Atom, int BitCount>
IMBREX_FLATTEN void multiply_codes(const std::uint8_t* first, Index stride, Index count, const InputBytes input,
                                   float* sums) {
  constexpr WeightBytes weights = QuantizedLanes<BitCount>::bytes;
  QuantizedLanes<BitCount> lanes(first, stride);
  const Index rows = input.all_rows();
  const InputBlock* const end = input.at(input.blocks);
  for (; count > 0 && BitCount == 4 && rows == 1; --count, sums += width) {
    Floats total = load(sums);
    for (const InputBlock* inputs = input.data; inputs != end; ++inputs) {
      Quads quads;
      const Floats scales = lanes.next(quads);
      total = plus_products<Atom, weights>(total, quads, scales, *inputs);
    }
    store(sums, total);
  }
  for (; count > 0; --count, sums += rows * width) {
    for (const InputBlock* inputs = input.data; inputs != end; inputs += rows) {
      Quads quads;
      const Floats scales = lanes.next(quads);
      accumulate_block<Atom, weights>(quads, scales, inputs, rows, sums);
    }
  }
}

// The kernels of one atom. Each adds to sums that lie by panel, then by row, then by lane.
struct ByteKernel {
  const char* name;
  ByteUnit unit;
  bool (*is_supported)();
  bool (*pays)();
  void (*kept)(BytePanels weight, Span panels, InputBytes input, float* sums);
  void (*rounded)(const Quads& quads, Floats scales, const InputBlock* input, Index rows, float* sums);
  void (*eight_bits)(const std::uint8_t* first, Index stride, Index count, InputBytes input, float* sums);
  void (*four_bits)(const std::uint8_t* first, Index stride, Index count, InputBytes input, float* sums);
};

template <class... Atoms>
constexpr auto byte_kernels_of(List<Atoms...> /*atoms*/) {
  return std::array{ByteKernel{Atoms::name, unit_of<Atoms>, Atoms::is_supported, Atoms::pays, multiply_kept<Atoms>,
                               accumulate_block<Atoms, WeightBytes::rotated>, multiply_codes<Atoms, 8>,
                               multiply_codes<Atoms, 4>}...};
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
      (bits == 4 ? decode_blocks<FourBits> : decode_blocks<EightBits>)(blocks + lane * bytes, 1, weights);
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
