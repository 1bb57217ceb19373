// Times the schedules as they are planned for more threads than there are cores. See bench/scaling.py.
#pragma once

#include <algorithm>
#include <chrono>

#include "imbrex/tile/context.h"

namespace imbrex::binding {

struct ThreadModel {
  int threads = 0;    // or none, and then PyTorch's are used
  double work = 0;    // seconds in operators
  double hidden = 0;  // of those, in workers that would have run beside a slower one
};

inline thread_local ThreadModel thread_model;

class Stopwatch {
 public:
  double seconds() const { return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count(); }

 private:
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
};

inline Threads modelled_threads() {
  const auto run = [](Index workers, Threads::Task task, void* state) {
    double slowest = 0;
    for (Index worker = 0; worker < workers; ++worker) {
      const Stopwatch watch;
      task(worker, worker + 1, state);
      const double seconds = watch.seconds();
      thread_model.hidden += std::min(slowest, seconds);
      slowest = std::max(slowest, seconds);
    }
  };
  return {thread_model.threads, run, true};
}

// Adds its own lifetime to the work.
struct TimedOperator : Stopwatch {
  ~TimedOperator() { thread_model.work += seconds(); }
};

}  // namespace imbrex::binding
