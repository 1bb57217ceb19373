// AMX's instructions. GCC 12's intrinsics take no constants for tiles, and do not tell the compiler what they read.
#pragma once

#include "imbrex/tile/base.h"

namespace imbrex::tile::cpu::isa {

constexpr Index tile_size = 16;  // rows, and words of four bytes in each

struct alignas(64) TileConfiguration {
  std::uint8_t palette, start_row, reserved[14];
  std::uint16_t row_bytes[16];
  std::uint8_t rows[16];
};

// oneDNN runs on the same threads, and may count on the configuration that it left there. No tile's data outlives a
// call of either library.
inline thread_local TileConfiguration callers_tiles;

inline void configure_tiles() {
  static constexpr TileConfiguration whole{
      1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
  asm volatile("sttilecfg %0" : "=m"(callers_tiles));
  asm volatile("ldtilecfg %0" : : "m"(whole));
}

// Released tiles need not be saved when the system switches threads.
inline void restore_tiles() {
  if (callers_tiles.palette == 0) {
    asm volatile("tilerelease");
  } else {
    asm volatile("ldtilecfg %0" : : "m"(callers_tiles));
  }
}

template <int Tile>
void zero_tile() {
  asm volatile("tilezero %%tmm%c0" : : "i"(Tile));
}

// Strides are in words.
template <int Tile>
void load_tile(const float* from, Index stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

// Loads a tile whose memory will not be read again soon, so that it displaces little in L1.
template <int Tile>
void stream_tile(const float* from, Index stride) {
  asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
void store_tile(float* to, Index stride) {  // NOLINT(readability-non-const-parameter)
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" : : "r"(to), "r"(stride), "i"(Tile) : "memory");
}

// Sums += A B, where A has a row for each line, and B one for each word.
template <int Sums, int A, int B>
void multiply_int8_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

// It takes subnormal numbers for zero.
template <int Sums, int A, int B>
void multiply_bfloat16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(Sums), "i"(A), "i"(B));
}

}  // namespace imbrex::tile::cpu::isa
