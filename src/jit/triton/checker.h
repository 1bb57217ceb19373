// Tests a launch's accesses for their bounds and for races. It lives in the library, so that a kernel compiles quickly.
#pragma once

#include "jit/triton/library.h"

namespace imbrex::triton {

enum class AccessKind : std::uint8_t { read, atomic_read, write, atomic_write };

// It stands for one program while that runs.
struct Watch;

// Gives the Python line of the accesses that follow, and the arguments that they may touch, if that is known.
IMBREX_API void locate(Watch& watch, const char* place, std::initializer_list<int> arguments);

// Throws unless the program may touch so many elements, each `stride` bytes after the last.
IMBREX_API void admit(Watch& watch, AccessKind kind, const void* first, Index bytes, Index stride = 0, int count = 1);

IMBREX_API void admit_atomic(Watch& watch, AccessKind kind, Order order, const void* at, Index bytes);

// Says that an atomic has changed memory, so that the programs are not in a deadlock.
IMBREX_API void note_progress(Watch& watch);

using WatchedProgram = void(const Launch& launch, const char* kernel, Watch& watch, void* scratch, Index number);

IMBREX_API void run_watched(const Context& context, const Launch& launch, const Description& kernel,
                            WatchedProgram* program);

}  // namespace imbrex::triton
