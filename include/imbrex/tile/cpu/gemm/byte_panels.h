// The layouts from which the kernels of byte_kernel.h read a weight.
#pragma once

#include "imbrex/tile/cpu/gemm/byte_blocks.h"
#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/gemm/paired_codes.h"

namespace imbrex::tile::cpu {

// Holds a weight's panels as the kernels read them. Each block is spread over four planes, with its scales in a fifth,
// because a core reads several streams faster than one.
class BytePanels {
 public:
  static constexpr Index planes = 4, plane_quads = block_quads / planes;

  static Index bytes(Index count) { return planes * plane_bytes(count) + count * width * Index{sizeof(BFloat16)}; }

  // It holds `count` blocks, panel after panel.
  BytePanels(void* memory, Index count) : data_(static_cast<char*>(memory)), plane_bytes_(plane_bytes(count)) {}

  isa::Bits* quads(Index block, Index plane) const {
    return reinterpret_cast<isa::Bits*>(data_ + plane * plane_bytes_) + block * plane_quads;
  }
  isa::Bits& quad(Index block, Index number) const { return quads(block, number / plane_quads)[number % plane_quads]; }
  BFloat16* scales(Index block) const {
    return reinterpret_cast<BFloat16*>(data_ + planes * plane_bytes_) + block * width;
  }

  // Begins to fetch what `prefetch_after` never reaches in a run of blocks that starts here.
  void prefetch_from(Index block) const {
    for (Index line = 0; line < ahead; line += 64)
      unrolled<planes>([&](auto plane) { prefetch(reinterpret_cast<const char*>(quads(block, plane)), line); });
  }

  void prefetch_after(Index block) const {
    constexpr Index block_bytes = plane_quads * sizeof(isa::Bits);
    unrolled<planes>([&](auto plane) {
      for (Index line = 0; line < block_bytes; line += 64)
        prefetch(reinterpret_cast<const char*>(quads(block, plane)), ahead + line);
    });
    prefetch(scales(block), ahead / Index{sizeof(BFloat16)});
  }

  void write(Index block, const Quads& from, Floats scale) const {
    unrolled<block_quads>([&](auto i) { quad(block, i) = from[i]; });
    isa::store_shorts(scales(block), (to_bits(scale) >> 16).raw);
  }

 private:
  static constexpr Index ahead = 768;  // It is counted in bytes of a plane.

  // The planes fall into different sets of the caches.
  static Index plane_bytes(Index count) { return round_up(count * plane_quads * Index{sizeof(isa::Bits)}, 1024) | 512; }

  char* data_;
  Index plane_bytes_;
};

// Walks along a row of codes for each lane. Lane i has the row that starts `i * stride` bytes on.
class LaneRows {
 public:
  LaneRows(const std::uint8_t* first, Index stride) : stride_(stride) {
    unrolled<4>([&](auto i) { rows_[i] = first + i * stride; });
  }

  // Gives four quads, from 16 bytes of each row.
  void read(Index offset, isa::Bits* quads) const {
    Floats rows[4];  // NOLINT(misc-const-correctness)
    unrolled<4>([&](auto i) { rows[i] = from_bits(Bits(isa::load_groups(rows_[i] + offset, 4 * stride_))); });
    const Floats low02 = shuffle<Zip<0>>(rows[0], rows[2]), high02 = shuffle<Zip<1>>(rows[0], rows[2]);
    const Floats low13 = shuffle<Zip<0>>(rows[1], rows[3]), high13 = shuffle<Zip<1>>(rows[1], rows[3]);
    quads[0] = to_bits(shuffle<Zip<0>>(low02, low13)).raw;
    quads[1] = to_bits(shuffle<Zip<1>>(low02, low13)).raw;
    quads[2] = to_bits(shuffle<Zip<0>>(high02, high13)).raw;
    quads[3] = to_bits(shuffle<Zip<1>>(high02, high13)).raw;
  }

  // Gives the bytes that `levels` has for the lower halves of 16 bytes of each row, and then those for the upper.
  void read_halves(isa::Bits levels, Quads& quads) const {
    read(0, quads);
    unrolled<4>([&](auto i) {
      quads[4 + i] = isa::look_up_bytes(levels, quads[i] >> 4 & 0x0f0f0f0fU);
      quads[i] = isa::look_up_bytes(levels, quads[i] & 0x0f0f0f0fU);
    });
  }

  // A lane's run is often too short for the processor to learn its stream, so these two fetch ahead in each lane.
  void prefetch_start() const {
    for (Index line = 0; line < ahead; line += 64) {
      for (Index lane = 0; lane < width; ++lane) prefetch(rows_[0], lane * stride_ + line);
    }
  }

  // Four lanes take their turn at each step, or eight if there are sixteen.
  void prefetch_ahead() {
    constexpr Index groups = (width + 7) / 8;
    unrolled<4 * groups>([&](auto lane) { prefetch(rows_[lane % 4], turn_ + lane / 4 * 4 * stride_ + ahead); });
    turn_ = (width - 4 * groups) * stride_ - turn_;
  }

  void advance(Index bytes) {
    unrolled<4>([&](auto i) {
      rows_[i] += bytes;
      hide(rows_[i]);
    });
  }

 private:
  static constexpr Index ahead = 512;

  const std::uint8_t* rows_[4];
  Index stride_, turn_ = 0;
};

// Reads a panel of a weight in imbrex's own format where it lies.
template <int BitCount>
class QuantizedLanes {
 public:
  static constexpr WeightBytes bytes = BitCount == 4 ? WeightBytes::four_bits : WeightBytes::eight_bits;
  static constexpr Index block_bytes = QuantizedMatrix::block_bytes(BitCount);

  QuantizedLanes(const std::uint8_t* first, Index stride) : rows_(first, stride) {}

  LaneRows& rows() { return rows_; }

  // Gives the next block, and returns its scales. A scale is the upper half of a block's last four bytes.
  Floats next(Quads& quads) {
    rows_.read(block_bytes - 16, quads);
    const Floats scales = from_bits(Bits(quads[3]) & 0xffff0000U);
    if constexpr (BitCount == 8) {
      rows_.read(0, quads);
      rows_.read(16, quads + 4);
    } else {
      rows_.read_halves(levels_, quads);
    }
    rows_.advance(block_bytes);
    return scales;
  }

 private:
  LaneRows rows_;
  isa::Bits levels_ = isa::load_groups(four_bit_bytes, 0);
};

using ScaleSquare = Floats[width];

// Lane i of vector j gets the scale of the bytes of block `first + i * apart + j`. BytePanels holds it exactly.
[[gnu::noinline]] IMBREX_FLATTEN inline void read_scale_square(const QuantizedMatrix& matrix, Index first, Index apart,
                                                               ScaleSquare& square) {
  for (Index lane = 0; lane < width; ++lane)
    square[lane] =
        BFloat16::widen(BFloat16::narrow(scales_from(matrix, first + lane * apart) * matrix.table->byte_unit));
  transpose(square);
}

// Does the same for paired codes, whose bytes the kernels take as they do 8-bit codes. Lane i starts at the row
// `first + i * apart`. `codes` are the first row's, or a copy of the rows. The caller lends room for the scales.
class PairedLanes {
 public:
  static constexpr WeightBytes bytes = WeightBytes::eight_bits;
  static constexpr Index block_bytes = QuantizedMatrix::paired_block_bytes;

  PairedLanes(const QuantizedMatrix& matrix, const std::uint8_t* codes, Index first, Index apart, ScaleSquare& room)
      : levels_(isa::load_groups(matrix.table->bytes, 0)),
        rows_(codes, apart * matrix.blocks * block_bytes),
        matrix_(matrix),
        scales_(room),
        first_block_(first * matrix.blocks),
        blocks_apart_(apart * matrix.blocks) {}

  LaneRows& rows() { return rows_; }

  Floats next(Quads& quads) {
    if (done_ % width == 0)
      read_scale_square(matrix_, first_block_ + static_cast<Index>(done_), blocks_apart_, scales_);
    rows_.read_halves(levels_, quads);
    rows_.advance(block_bytes);
    return scales_[done_++ % width];
  }

 private:
  isa::Bits levels_;
  LaneRows rows_;
  const QuantizedMatrix& matrix_;
  ScaleSquare& scales_;
  Index first_block_, blocks_apart_;
  std::size_t done_ = 0;
};

// Copies the `width` dense rows of blocks that the lanes start at to a panel, whose first block is given.
template <class Lanes>
IMBREX_FLATTEN void copy_codes(Lanes lanes, const std::uint8_t* rows, Index blocks, const BytePanels to, Index first) {
  constexpr Index panel_block_bytes = width * Lanes::block_bytes;
  for (Index block = 0; block < blocks; ++block) {
    for (Index line = 0; line < panel_block_bytes; line += 64)
      prefetch(rows, (blocks + block) * panel_block_bytes + line);
    Quads quads;
    const Floats scales = lanes.next(quads);
    to.write(first + block, quads, scales);
  }
}

}  // namespace imbrex::tile::cpu
