// Weights in blocks of 32 narrow codes. imbrex's own format, which docs/reference/formats.md describes, is written and
// read here. The products read every format through `with_blocks`.
#pragma once

#include <array>

#include "imbrex/tile/cpu/cursor.h"
#include "imbrex/tile/cpu/gemm/paired_codes.h"
#include "imbrex/tile/cpu/shuffle.h"
#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/reductions.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

// A code is signed, and is stored with `zero` added. It stands for level(code, scale).
struct EightBits {
  static constexpr Index code_bytes = 32;
  static constexpr float zero = 128, lowest_level = -128;
  static constexpr std::array<float, 1> stretches{1.F};  // of the scale that fits the largest weight, to try

  static Floats level(Floats code, Floats scale) { return code * scale; }

  static Floats nearest(Floats x) { return (min(max(x, -zero), zero - 1) + 0x1.8p23F) - 0x1.8p23F; }

  static void unpack(const std::uint8_t* bytes, BlockOfFloats& codes) {
    unrolled<block_vectors>([&](auto i) { codes[i] = load(bytes + i * width) - zero; });
  }

  static void pack(const float* codes, std::uint8_t* bytes) {
    for (Index i = 0; i < code_bytes; ++i) bytes[i] = static_cast<std::uint8_t>(codes[i] + zero);
  }
};

// The levels are closer near zero, where most weights are. Unlike NF4's table, a cubic needs no shuffle.
struct FourBits {
  static constexpr Index code_bytes = 16;
  static constexpr float zero = 8, lowest_level = -12;
  static constexpr std::array<float, 5> stretches{1.F, 0.88F, 0.94F, 1.08F, 1.2F};

  static Floats level(Floats code, Floats scale) { return code * fma(code * code, scale * (1.F / 128), scale); }

  static Floats nearest(Floats x) {
    Floats size = 0.F;
    for (const float edge : {0.504F, 1.535F, 2.637F, 3.855F, 5.238F, 6.832F, 8.684F, 10.84F})  // between levels
      size = size + where(abs(x) > edge, 1.F, 0.F);
    return where(x < 0.F, -size, min(size, zero - 1));
  }

  // Added to 2^23, a byte lies in a float's last bits.
  static void unpack(const std::uint8_t* bytes, BlockOfFloats& codes) {
    unrolled<block_vectors / 2>([&](auto i) {
      const Bits both = to_bits(load(bytes + i * width) + 0x1p23F);
      codes[i] = from_bits(both & 0x4b00000fU) - (0x1p23F + zero);
      codes[i + block_vectors / 2] = fma(from_bits(both & 0x4b0000f0U), Floats(1.F / 16), Floats(-0x1p19F - zero));
    });
  }

  static void pack(const float* codes, std::uint8_t* bytes) {
    for (Index i = 0; i < code_bytes; ++i)
      bytes[i] = static_cast<std::uint8_t>(codes[i] + zero + 16 * (codes[i + code_bytes] + zero));
  }
};

template <class Codes>
void decode_block(const std::uint8_t* bytes, BlockOfFloats& values) {
  const std::uint8_t* of_scale = bytes + Codes::code_bytes;
  const Floats scale = BFloat16::widen(std::uint32_t{of_scale[0]} | std::uint32_t{of_scale[1]} << 8);
  if constexpr (std::is_same_v<Codes, FourBits> && width == 16) {  // One vector holds all the levels.
    const Floats levels = Codes::level(to_floats(Bits::lane_numbers()) - Codes::zero, scale);
    const Bits both = to_bits(load(bytes) + 0x1p23F);
    values[0] = look_up(levels, both);
    values[1] = look_up(levels, both >> 4);
  } else {
    Codes::unpack(bytes, values);
    unrolled<block_vectors>([&](auto i) { values[i] = Codes::level(values[i], scale); });
  }
}

// Decodes one block after another, as PairedBlocks does for the other formats.
template <class Codes>
class OwnBlocks {
 public:
  OwnBlocks(const QuantizedMatrix& matrix, Index first) : bytes_(matrix.data + first * block_bytes) {}

  const std::uint8_t* bytes() const { return bytes_; }

  void next(BlockOfFloats& values) {
    decode_block<Codes>(bytes_, values);
    bytes_ += block_bytes;
  }

 private:
  static constexpr Index block_bytes = Codes::code_bytes + 2;

  const std::uint8_t* bytes_;
};

// Calls `use` with a tag, whose `type` is the class that decodes the matrix's blocks.
template <class Use>
void with_blocks(const QuantizedMatrix& matrix, Use use) {
  if (matrix.table != nullptr) return use(std::common_type<PairedBlocks>{});
  matrix.bits == 4 ? use(std::common_type<OwnBlocks<FourBits>>{}) : use(std::common_type<OwnBlocks<EightBits>>{});
}

// Tries a few scales, and returns the one with the least squared error. The weights have been divided by the largest.
template <class Codes>
float best_scale(const BlockOfFloats& weights) {
  float best = 0, best_fit = -1;
  for (const float stretch : Codes::stretches) {
    const float inverse = Codes::lowest_level / stretch;
    Floats products = 0.F, squares = 0.F;
    unrolled<block_vectors>([&](auto i) {
      const Floats level = Codes::level(Codes::nearest(weights[i] * inverse), 1.F);
      products = fma(level, weights[i], products);
      squares = fma(level, level, squares);
    });
    const float product = fold_lanes(SumFold{}, products), scale = product / fold_lanes(SumFold{}, squares);
    if (scale * product > best_fit) {
      best = scale;
      best_fit = scale * product;
    }
  }
  return best;
}

// The scale's sign gives the largest weight the side that has one more level.
template <class Codes>
IMBREX_FLATTEN void encode_block(const float* weights, std::uint8_t* bytes) {
  BlockOfFloats relative;
  Floats highest = 0.F, lowest = 0.F;
  unrolled<block_vectors>([&](auto i) {
    highest = max(highest, load(weights + i * width));
    lowest = min(lowest, load(weights + i * width));
  });
  const float above = fold_lanes(MaxFold{}, highest), below = fold_lanes(MaxFold{}, -lowest);
  const float largest = above > below ? above : -below;
  float codes[QuantizedMatrix::block_size] = {};
  std::uint32_t scale = 0;
  if (std::max(above, below) > 1e-30F) {  // or a scale could be subnormal
    unrolled<block_vectors>([&](auto i) { relative[i] = load(weights + i * width) * (1 / largest); });
    scale = BFloat16::narrow(best_scale<Codes>(relative) * largest);
    const float inverse = largest / BFloat16::widen(scale);
    unrolled<block_vectors>([&](auto i) { store(codes + i * width, Codes::nearest(relative[i] * inverse)); });
  }
  Codes::pack(codes, bytes);
  bytes[Codes::code_bytes] = scale & 0xff;
  bytes[Codes::code_bytes + 1] = scale >> 8;
}

// Calls visit(some rows) on all threads. The bands are narrower if there would be too few of them.
template <class Visit>
void for_each_band(const Context& context, Index rows, Index columns, Visit visit) {
  const Index band = std::clamp<Index>(rows / (Index{2} * context.threads.count), 1, 16);
  for_each_span(context, rows, band, /*cost=*/ceil_div(columns, 2), visit);
}

// Each row of the weights is dense, and has the matrix's padded columns.
inline void quantize(const Context& context, const float* weights, const QuantizedMatrix& matrix) {
  const auto encode = matrix.bits == 4 ? encode_block<FourBits> : encode_block<EightBits>;
  for_each_band(context, matrix.rows, matrix.padded_columns(), [&](Span rows) {
    for (Index block = rows.first * matrix.blocks; block < rows.end() * matrix.blocks; ++block)
      encode(weights + block * QuantizedMatrix::block_size, matrix.block(block));
  });
}

// Widens some blocks, which are counted through all the rows.
IMBREX_FLATTEN inline void decode_blocks(const QuantizedMatrix& matrix, Span numbers, float* weights) {
  with_blocks(matrix, [&](auto tag) {
    typename decltype(tag)::type blocks(matrix, numbers.first);
    float* const end = weights + numbers.count * QuantizedMatrix::block_size;
    for (float* to = weights; to != end; to += QuantizedMatrix::block_size) {
      BlockOfFloats values;
      blocks.next(values);
      unrolled<block_vectors>([&](auto i) { store(to + i * width, values[i]); });
    }
  });
}

inline void dequantize(const Context& context, const DequantizeWork& work) {
  constexpr Index block_size = QuantizedMatrix::block_size, longest = 32 * block_size;
  for_each_band(context, work.rows, work.columns, [&](Span rows) {
    alignas(64) float piece[longest];
    for (Index row = rows.first; row < rows.end(); ++row) {
      const Index first_block = (work.chosen != nullptr ? work.chosen[row] : row) * work.matrix.blocks;
      for (Index done = 0; done < work.columns; done += longest) {
        const Index count = std::min(longest, work.columns - done);
        decode_blocks(work.matrix, {first_block + done / block_size, ceil_div(count, block_size)}, piece);
        unstage(piece, longest, 1, count, work.to.from(row, done));
      }
    }
  });
}

// One row of the matrix, decoded in registers, meets `Rows` dense rows of x, which have its padded columns. The results
// are a column of y.
template <class Blocks, int Rows>
IMBREX_FLATTEN void dot_with_codes(const float* x, const QuantizedMatrix& matrix, Index row, Matrix<float> y) {
  const Index stride = matrix.padded_columns();
  Blocks blocks(matrix, row * matrix.blocks);
  Floats sums[Rows][2];
  unrolled<Rows>([&](auto i) { sums[i][0] = sums[i][1] = 0.F; });
  for (const float* end = x + stride; x < end; x += QuantizedMatrix::block_size) {
    prefetch(blocks.bytes(), 1024);
    BlockOfFloats values;
    blocks.next(values);
    unrolled<block_vectors>([&](auto j) {
      unrolled<Rows>(
          [&](auto i) { sums[i][j % 2] = fma(load(x + i * stride + j * width), values[j], sums[i][j % 2]); });
    });
  }
  unrolled<Rows>([&](auto i) { *y.at(i, 0) = fold_lanes(SumFold{}, sums[i][0] + sums[i][1]); });
}

// Computes y = x lines^T, for some lines of the matrix and the few rows of x that decoding has.
inline void multiply_quantized(const float* x, Index rows, const QuantizedMatrix& matrix, Span lines, Matrix<float> y) {
  with_blocks(matrix, [&](auto tag) {
    using Blocks = typename decltype(tag)::type;
    constexpr std::array kernels{dot_with_codes<Blocks, 1>, dot_with_codes<Blocks, 2>, dot_with_codes<Blocks, 3>,
                                 dot_with_codes<Blocks, 4>};
    for (Index line = 0; line < lines.count; ++line) {
      for (Index done = 0; done < rows; done += 4)
        kernels[std::min<Index>(4, rows - done) - 1](x + done * matrix.padded_columns(), matrix, lines.first + line,
                                                     y.from(done, line));
    }
  });
}

}  // namespace imbrex::tile::cpu
