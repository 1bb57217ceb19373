// What the library does for a Triton kernel. It is kept out of the kernel's module, which then compiles quickly.
#pragma once

#include "imbrex/tile/tile.h"
#include "imbrex/tile/view.h"
#include "jit/triton/dot_unit.h"
#include "jit/triton/launch.h"
#include "jit/triton/prefetcher.h"

namespace imbrex::triton {

enum Order : std::uint8_t { relaxed = 0, acquire = 1, release = 2, acq_rel = 3 };

[[noreturn]] IMBREX_API void throw_failure(const char* what, const char* kernel, Ids program);

IMBREX_API std::uint64_t monotonic_nanoseconds();

// A thread's share of a launch on a CPU.
struct alignas(line_bytes) Worker {
  void* scratch;
  bool is_alone;
  const bool* has_failed;  // whether any program has, to be read atomically
  bool shares_its_core;
  Prefetcher prefetcher = {};
};

IMBREX_API void let_others_run();

using Programs = void(const Launch& launch, const char* kernel, Worker& worker, tile::Span numbers);

IMBREX_API void run_on_threads(const Context& context, const Launch& launch, const Description& kernel,
                               Programs* programs);

IMBREX_API const DotUnit& dot_unit_for(FactorType type, DotShape shape);

// Multiplies, and meanwhile prefetches all that is expected.
IMBREX_API void multiply_blocks(const DotUnit& unit, const PackedDot& dot, Prefetcher& prefetcher);

// The rows must be whole cache lines.
IMBREX_API void transpose_block(tile::TileMemory to, tile::TileMemory from);

}  // namespace imbrex::triton
