// The running core's two pipes, each of which issues one operation a cycle. They are inline, being called so often.
#pragma once

#include <algorithm>
#include <cstdint>

#include "sim/sunway/costs.h"

#define IMBREX_SIMULATES_SUNWAY

namespace imbrex::sim::sunway {

struct Pipes {
  std::int64_t arithmetic = 0, ldm = 0;  // the cycle at which each is next free
  std::int64_t arithmetic_cost = 1, division_cost = 1, ldm_cost = 1;
  std::uintptr_t ldm_start = 0, ldm_taken = 0;
};

extern Pipes pipes;

// Throws, unless it is on the core's stack, which lies in LDM too.
void check_stack(const void* address);
[[noreturn]] void refuse_misaligned_vector();

inline void note_arithmetic(int operations) { pipes.arithmetic += operations * pipes.arithmetic_cost; }
inline void note_division() { pipes.arithmetic += pipes.division_cost; }

inline void note_access(const void* address, int bytes) {
  const std::uintptr_t offset = reinterpret_cast<std::uintptr_t>(address) - pipes.ldm_start;
  if (offset >= pipes.ldm_taken || offset + bytes > pipes.ldm_taken) check_stack(address);
  pipes.ldm = std::max(pipes.ldm, pipes.arithmetic - pipe_slack) + pipes.ldm_cost;
  pipes.arithmetic = std::max(pipes.arithmetic, pipes.ldm - pipe_slack);
}

}  // namespace imbrex::sim::sunway
