// Keeps an object and its scratch memory for each worker, so that a head's tasks share what the first has prepared.
#pragma once

#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

// Hands out whole cache lines of a worker's scratch memory. Without any, it only counts them.
class ScratchCutter {
 public:
  explicit ScratchCutter(float* memory = nullptr) : memory_(memory) {}

  float* take(Index floats) {
    const Index first = std::exchange(taken_, taken_ + round_up(floats, line_floats));
    return memory_ == nullptr ? nullptr : memory_ + first;
  }

  Matrix<float> take_rows(Index rows, Index size) {
    const Index stride = round_up(size, line_floats);
    return {take(rows * stride), stride, 1};
  }

  Index taken() const { return taken_; }

 private:
  float* memory_;
  Index taken_ = 0;
};

// Makes `count` objects, each as `Worker(scratch, arguments...)`.
template <class Worker, class... Arguments>
Worker* make_workers(Temporaries& temporaries, int count, const Arguments&... arguments) {
  static_assert(std::is_trivially_destructible_v<Worker>);
  auto* workers = temporaries.take<Worker>(count);
  ScratchCutter counter;
  new (workers) Worker(counter, arguments...);
  const WorkerScratch memory(temporaries, count, counter.taken());
  for (int worker = 0; worker < count; ++worker) {
    ScratchCutter scratch(memory[worker]);
    new (workers + worker) Worker(scratch, arguments...);
  }
  return workers;
}

}  // namespace imbrex::tile::cpu
