// How a Tensor Core is told where an operand lies in shared memory.
#pragma once

#include "imbrex/tile/cuda/fragments.cuh"

namespace imbrex::tile::cuda {

// Its swizzle is the hardware's of 128 bytes, provided that it starts at a multiple of `swizzle_bytes`.
using BoxTile = SharedTile<std::uint16_t>;
constexpr unsigned swizzle_bytes = 8 * panel_bytes;

// Three fields in units of 16 bytes: the start, the step between panels, and the step between groups of eight rows.
IMBREX_KERNEL std::uint64_t descriptor_of(int generation, std::uint32_t address, unsigned panel_step) {
  const std::uint64_t swizzle = generation == hopper ? 1ULL << 62 : 2ULL << 61 | 1ULL << 46;  // and Blackwell's version
  return (address & 0x3ffffU) >> 4 | std::uint64_t{panel_step >> 4} << 16 | std::uint64_t{swizzle_bytes >> 4} << 32 |
         swizzle;
}

// Describes 32 bytes of K. Along K these lie in one panel, and that step is not used.
template <int Generation>
IMBREX_DEVICE std::uint64_t describe(BoxTile tile, bool is_along, unsigned lane, unsigned k) {
  const unsigned row = is_along ? lane : k, column = is_along ? k : lane;
  const unsigned offset = (column / BoxTile::panel_columns * tile.rows + row) * panel_bytes + 2 * column % panel_bytes;
  const std::uint64_t first =
      descriptor_of(Generation, shared_address(tile.data), is_along ? chunk_bytes : tile.rows * panel_bytes);
  return first >> 32 << 32 | (static_cast<std::uint32_t>(first) + offset / chunk_bytes);  // one addition for each use
}

// Blackwell's instruction descriptor, for sums in float.
IMBREX_KERNEL std::uint32_t kind_of_product(Format format, unsigned rows, unsigned columns, Pair<bool> are_along) {
  const std::uint32_t type = format == Format::bfloat16 ? 1 : 0;
  return 1U << 4 | type << 7 | type << 10 | (are_along.first ? 0 : 1U << 15) | (are_along.second ? 0 : 1U << 16) |
         columns / 8 << 17 | rows / 16 << 24;
}

template <class Registers, unsigned Count>
IMBREX_DEVICE void pin_all(Registers (&all)[Count]) {
  IMBREX_UNROLL
  for (Registers& some : all) {
    IMBREX_UNROLL
    for (auto& one : some.at) pin(one);
  }
}

}  // namespace imbrex::tile::cuda
