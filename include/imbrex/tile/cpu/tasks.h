// Spreads numbered tasks over the caller's threads.
#pragma once

#include <algorithm>
#include <atomic>
#include <new>

#include "imbrex/tile/context.h"
#include "imbrex/tile/cpu/lanes.h"
#include "imbrex/tile/view.h"

namespace imbrex::tile::cpu {

// Waking a thread costs about as much as this many elements of a simple kernel.
constexpr Index elements_per_worker = 16 << 10;

// Returns one worker, or as many as there are tasks and threads. OpenMP wakes the whole team for any region and waits
// for all of it, so a number in between would save nothing. That wait grows with the team.
inline int workers_for(const Context& context, Index tasks, Index elements) {
  const Index threads = context.threads.count;
  if (elements < (2 + threads / 16) * elements_per_worker) return 1;
  return static_cast<int>(std::clamp<Index>(tasks, 1, threads));
}

// Part `part` of `parts` nearly equal parts of `count` starts here.
inline Index share(Index count, Index parts, Index part) { return count / parts * part + count % parts * part / parts; }

// Says how neighbouring tasks depend on each other.
struct TaskOrder {
  Index run_length = 1;       // Within each run of this many, tasks are handed out in order.
  Index fewest_to_steal = 1;  // An idle worker helps another only if that one has this many tasks left.
};

namespace detail {

struct alignas(64) Queue {
  std::atomic<Index> next;
  Index end;
};

struct Crew {
  Queue* queues;
  int workers, queues_per_worker;
  Index fewest_to_steal;
  void (*run)(const void* body, Index task, int worker);
  const void* body;
  std::atomic<bool> has_failed{false};
  Failure* failure = nullptr;  // It is the first of any task.
};

// A worker starts on a run of neighbouring tasks, which keeps its memory streams long, and then helps the others.
inline void drain(const Crew& crew, Index first_worker, Index end_worker) {
  for (auto worker = static_cast<int>(first_worker); worker < end_worker; ++worker) {
    for (int step = 0; step < crew.queues_per_worker; ++step) {
      Queue& queue = crew.queues[(worker + step) % crew.workers];
      if (step > 0 && queue.end - queue.next.load(std::memory_order_relaxed) < crew.fewest_to_steal) continue;
      while (queue.next.load(std::memory_order_relaxed) < queue.end) {
        const Index task = queue.next.fetch_add(1, std::memory_order_relaxed);
        if (task < queue.end) crew.run(crew.body, task, worker);
      }
    }
  }
  isa::finish_streaming();
}

inline void drain_without_throwing(Index first_worker, Index end_worker, void* state) {
  Crew& crew = *static_cast<Crew*>(state);
  Failure failure;
  failure.capture([&] { drain(crew, first_worker, end_worker); });
  if (failure.has_happened() && !crew.has_failed.exchange(true)) *crew.failure = failure;
}

[[gnu::noinline]] inline void run_alone(Index tasks, void (*run)(const void*, Index, int), const void* body) {
  for (Index task = 0; task < tasks; ++task) run(body, task, 0);
  isa::finish_streaming();
}

[[gnu::noinline]] inline void run_crew(const Context& context, Index tasks, Index run_length, Crew crew) {
  Temporaries temporaries(context);
  const auto start = [&](int worker) { return share(tasks / run_length, crew.workers, worker) * run_length; };
  crew.queues = temporaries.take<Queue>(crew.workers);
  for (int worker = 0; worker < crew.workers; ++worker)
    new (crew.queues + worker) Queue{{start(worker)}, start(worker + 1)};
  Failure failure;
  crew.failure = &failure;
  context.threads.run(crew.workers, drain_without_throwing, &crew);
  failure.raise();
}

}  // namespace detail

// Calls body(task, worker) for every task. No result may depend on which worker got a task.
template <class Body>
void for_each_task(const Context& context, Index tasks, int workers, const Body& body, TaskOrder order = {}) {
  const auto run = [](const void* erased, Index task, int worker) {
    (*static_cast<const Body*>(erased))(task, worker);
  };
  if (workers == 1) return detail::run_alone(tasks, run, &body);
  const int queues_per_worker = context.threads.are_modelled ? 1 : workers;
  detail::run_crew(context, tasks, order.run_length,
                   {nullptr, workers, queues_per_worker, order.fewest_to_steal, run, &body});
}

// Cuts [0, count) into spans of `length`, and calls body(span) for each. One index costs as much as `cost` elements of
// a simple kernel.
template <class Body>
void for_each_span(const Context& context, Index count, Index length, Index cost, const Body& body) {
  const Index tasks = ceil_div(count, length);
  const auto span_of = [&](Index task) { return Span{task * length, std::min(length, count - task * length)}; };
  for_each_task(context, tasks, workers_for(context, tasks, count * cost),
                [&](Index task, int /*worker*/) { body(span_of(task)); });
}

// Floats of workspace for each worker, on cache lines of their own.
class WorkerScratch {
 public:
  WorkerScratch(Temporaries& temporaries, int workers, Index floats)
      : stride_(round_up(floats, line_floats)),
        data_(floats == 0 ? nullptr : temporaries.take_for_workers<float>(workers, stride_)) {}

  float* operator[](int worker) const { return data_ + worker * stride_; }

 private:
  Index stride_;
  float* data_;
};

}  // namespace imbrex::tile::cpu
