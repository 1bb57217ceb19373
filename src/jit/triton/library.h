// What the library does for a Triton kernel. It is kept out of the kernel's module, which then compiles quickly.
#pragma once

#include "imbrex/tile/tile.h"
#include "imbrex/tile/view.h"
#include "jit/triton/launch.h"

namespace imbrex::triton {

constexpr int line_bytes = 64;  // of a cache

struct Ids {
  std::int32_t of[3];
};

[[noreturn]] IMBREX_API void throw_failure(const char* what, const char* kernel, Ids program);

IMBREX_API std::uint64_t monotonic_nanoseconds();

// Rows of memory that a load is expected to read next.
struct Rows {
  std::intptr_t first;
  Index stride, bytes, count;
};

// A thread's share of a launch on a CPU.
struct alignas(line_bytes) Worker {
  static constexpr int most_loads = 8;

  void* scratch;
  bool is_alone;
  const bool* has_failed;  // whether any program has, to be read atomically
  void (*stream)(float* to, const float* from, Index lines);

  std::intptr_t last_addresses[most_loads] = {};  // of the first few loads in the kernel's text
  Rows expected[most_loads] = {};
  int expected_count = 0;
};

using Programs = void(const Launch& launch, const char* kernel, Worker& worker, tile::Span numbers);

IMBREX_API void run_on_threads(const Context& context, const Launch& launch, const Description& kernel,
                               Programs* programs);

// c += a b, while the worker's expected rows are prefetched.
IMBREX_API void multiply_blocks(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b, Worker& worker);

// For rows of whole cache lines.
IMBREX_API void transpose_block(tile::TileMemory to, tile::TileMemory from);

}  // namespace imbrex::triton
