// Threads for a Context, for programs that are compiled with OpenMP.
#pragma once

#include "imbrex/tile/context.h"

namespace imbrex {

inline Threads openmp_threads() {
  const auto run = [](Index workers, Threads::Task task, void* state) {
#pragma omp parallel for schedule(static, 1)
    for (Index worker = 0; worker < workers; ++worker) task(worker, worker + 1, state);
  };
  int count = 0;
#pragma omp parallel reduction(+ : count)
  count += 1;
  return {count, run};
}

}  // namespace imbrex
