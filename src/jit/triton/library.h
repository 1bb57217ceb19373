// What the library does for a Triton kernel. It is kept out of the kernel's module, which then compiles quickly.
#pragma once

#include "imbrex/tile/tile.h"
#include "imbrex/tile/view.h"
#include "jit/triton/launch.h"
#include "jit/triton/prefetcher.h"

namespace imbrex::triton {

struct Ids {
  std::int32_t of[3];
};

[[noreturn]] IMBREX_API void throw_failure(const char* what, const char* kernel, Ids program);

IMBREX_API std::uint64_t monotonic_nanoseconds();

// A thread's share of a launch on a CPU.
struct alignas(line_bytes) Worker {
  void* scratch;
  bool is_alone;
  const bool* has_failed;  // whether any program has, to be read atomically
  Prefetcher prefetcher = {};
};

using Programs = void(const Launch& launch, const char* kernel, Worker& worker, tile::Span numbers);

IMBREX_API void run_on_threads(const Context& context, const Launch& launch, const Description& kernel,
                               Programs* programs);

// c += a b, and prefetches all that is expected meanwhile.
IMBREX_API void multiply_blocks(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b, Prefetcher& prefetcher);

// The rows must be whole cache lines.
IMBREX_API void transpose_block(tile::TileMemory to, tile::TileMemory from);

}  // namespace imbrex::triton
