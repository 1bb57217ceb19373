// Runs AMX's instructions on a processor that lacks them, so that the very code that is shipped can be tested.
#pragma once

#include <cstdint>

namespace amx {

// From now on, each of them traps and is emulated. There is one set of tiles, so only one thread may use them.
void start_emulating();

// The tiles, in lowered.cpp.
struct Tile {
  int number;
  std::uint16_t rows, row_bytes;
};

void zero(Tile tile);
void load(Tile tile, const void* from, std::int64_t stride);
void store(Tile tile, void* to, std::int64_t stride);
void tdpbssd(Tile sums, Tile a, Tile b);
void tdpbf16ps(Tile sums, Tile a, Tile b);

}  // namespace amx
