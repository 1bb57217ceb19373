// Spreads numbered tasks over the caller's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "imbrex/tile/context.h"
#include "imbrex/tile/cpu/lanes.h"

namespace imbrex::tile::cpu {

// Waking a thread costs about as much as this many elements of a simple kernel.
constexpr Index elements_per_worker = 16 << 10;

inline int workers_for(const Context& context, Index tasks, Index elements) {
  return static_cast<int>(std::clamp<Index>(std::min(tasks, elements / elements_per_worker), 1, context.threads.count));
}

// Part `part` of `parts` nearly equal parts of `count` starts here.
inline Index share(Index count, Index parts, Index part) { return count / parts * part + count % parts * part / parts; }

namespace detail {

struct alignas(64) Queue {
  std::atomic<Index> next;
  Index end;
};

struct Crew {
  Queue* queues;
  int workers, queues_per_worker;
  void (*run)(const void* body, Index task, int worker);
  const void* body;
};

// A worker starts on a run of neighbouring tasks, which keeps its memory streams long, and then helps the others.
inline void drain(Index first_worker, Index end_worker, void* state) {
  const Crew& crew = *static_cast<const Crew*>(state);
  for (auto worker = static_cast<int>(first_worker); worker < end_worker; ++worker) {
    for (int step = 0; step < crew.queues_per_worker; ++step) {
      Queue& queue = crew.queues[(worker + step) % crew.workers];
      while (queue.next.load(std::memory_order_relaxed) < queue.end) {
        const Index task = queue.next.fetch_add(1, std::memory_order_relaxed);
        if (task < queue.end) crew.run(crew.body, task, worker);
      }
    }
  }
  isa::finish_streaming();
}

}  // namespace detail

// Calls body(task, worker) for every task. No result may depend on which worker got a task.
// Within each run of `run_length`, tasks are handed out in order.
template <class Body>
void for_each_task(const Context& context, Index tasks, int workers, const Body& body, Index run_length = 1) {
  Temporaries temporaries(context);
  const auto start = [&](int worker) { return share(tasks / run_length, workers, worker) * run_length; };
  auto* queues = temporaries.take<detail::Queue>(workers);
  for (int worker = 0; worker < workers; ++worker) {
    new (queues + worker) detail::Queue{{start(worker)}, start(worker + 1)};
  }
  const auto run = [](const void* erased, Index task, int worker) {
    (*static_cast<const Body*>(erased))(task, worker);
  };
  detail::Crew crew{queues, workers, context.threads.are_modelled ? 1 : workers, run, &body};
  if (workers == 1) {
    detail::drain(0, 1, &crew);
  } else {
    context.threads.run(workers, detail::drain, &crew);
  }
}

// Floats of workspace for each worker, on cache lines of their own.
class WorkerScratch {
 public:
  WorkerScratch(Temporaries& temporaries, int workers, Index floats)
      : stride_(round_up(floats, line_floats)), data_(temporaries.take_for_workers<float>(workers, stride_)) {}

  float* operator[](int worker) const { return data_ + worker * stride_; }

 private:
  Index stride_;
  float* data_;
};

}  // namespace imbrex::tile::cpu
