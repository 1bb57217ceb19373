// Runs the programs of a cooperative Triton launch, which all have to be under way at once.
#pragma once

#include <thread>
#include <vector>

#include "imbrex/tile/base.h"

namespace imbrex::triton {

// Calls `run(number)` for each number, on a thread of its own. The caller's pool may have too few, or run its tasks in
// turn. If the system refuses a thread, `abandon` must make the others stop waiting for it.
template <class Run, class Abandon>
void run_together(Index count, Run run, Abandon abandon) {
  std::vector<std::thread> threads;
  try {
    for (Index number = 1; number < count; ++number) threads.emplace_back(run, number);
  } catch (...) {
    abandon();
  }
  run(0);
  for (std::thread& thread : threads) thread.join();
}

}  // namespace imbrex::triton
