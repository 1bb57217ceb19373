// What the library does for a Triton kernel. It is kept out of the kernel's module, which then compiles quickly. The
// module links to nothing of imbrex, and no exception passes between the two.
#pragma once

#include "imbrex/tile/tile.h"
#include "imbrex/tile/view.h"
#include "jit/triton/dot_unit.h"
#include "jit/triton/launch.h"
#include "jit/triton/prefetcher.h"

namespace imbrex::triton {

enum Order : std::uint8_t { relaxed = 0, acquire = 1, release = 2, acq_rel = 3 };
enum class AccessKind : std::uint8_t { read, atomic_read, write, atomic_write };

// A thread's share of a launch on a CPU.
struct alignas(line_bytes) Worker {
  void* scratch;
  bool is_alone;
  const bool* has_failed;  // It says whether any program has failed, and is read atomically.
  bool shares_its_core;
  Prefetcher prefetcher = {};
};

// It stands for one program while that runs on `checked`.
struct Watch;

// Says why a program stopped early. It has no text if all went well.
struct Fault {
  const char* text = nullptr;
  Ids program = {};
};

using Programs = Fault(const Launch& launch, Worker& worker, tile::Span numbers);
using WatchedProgram = Fault(const Launch& launch, Watch& watch, void* scratch, Index number);

// These test a launch's accesses for their bounds and for races. They return the text of a fault, or null.
struct Checker {
  void (*run)(const Context& context, const Launch& launch, const Description& kernel, WatchedProgram* program);

  // Gives the Python line of the accesses that follow, and the arguments that they may touch, if that is known.
  const char* (*locate)(Watch& watch, const char* place, const int* arguments, std::size_t count);

  // Tests so many elements, each `stride` bytes after the last.
  const char* (*admit)(Watch& watch, AccessKind kind, const void* first, Index bytes, Index stride, int count);
  const char* (*admit_atomic)(Watch& watch, AccessKind kind, Order order, const void* at, Index bytes);

  // Says that an atomic has changed memory, so that the programs are not in a deadlock.
  void (*note_progress)(Watch& watch);
};

// The functions that run a launch put any fault into its `failure`.
struct Library {
  void (*run_on_threads)(const Context& context, const Launch& launch, const Description& kernel, Programs* programs);
  const DotUnit* (*dot_unit_for)(FactorType type, DotShape shape);  // It may return null.

  // Multiplies, and meanwhile prefetches all that is expected.
  void (*multiply_blocks)(const DotUnit& unit, const PackedDot& dot, Prefetcher& prefetcher);

  // The rows must be whole cache lines.
  void (*transpose_block)(tile::TileMemory to, tile::TileMemory from);

  std::uint64_t (*monotonic_nanoseconds)();
  void (*let_others_run)();
  Checker checker;
};

}  // namespace imbrex::triton
