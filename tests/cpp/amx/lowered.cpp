// What AMX's instructions do, by Clang's account: -O0 -mllvm -enable-x86-scalar-amx=true turns these into loops.
#include <immintrin.h>

#include "emulator.h"

namespace amx {
namespace {

_tile1024i tiles[8];

__tile1024i read(Tile tile) { return {tile.rows, tile.row_bytes, tiles[tile.number]}; }

}  // namespace

void zero(Tile tile) {
  __tile1024i result = read(tile);
  __tile_zero(&result);
  tiles[tile.number] = result.tile;
}

void load(Tile tile, const void* from, std::int64_t stride) {
  __tile1024i result = read(tile);
  __tile_loadd(&result, from, stride);
  tiles[tile.number] = result.tile;
}

void store(Tile tile, void* to, std::int64_t stride) { __tile_stored(to, stride, read(tile)); }

void tdpbssd(Tile sums, Tile a, Tile b) {
  __tile1024i result = read(sums);
  __tile_dpbssd(&result, read(a), read(b));
  tiles[sums.number] = result.tile;
}

void tdpbf16ps(Tile sums, Tile a, Tile b) {
  __tile1024i result = read(sums);
  __tile_dpbf16ps(&result, read(a), read(b));
  tiles[sums.number] = result.tile;
}

}  // namespace amx
