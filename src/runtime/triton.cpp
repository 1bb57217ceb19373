#include "runtime/triton.h"

#include <chrono>
#include <exception>
#include <utility>

#include "imbrex/compiled.h"
#include "imbrex/tile/cpu/drivers.h"
#include "runtime/together.h"
#include "targets/target.h"

namespace imbrex::triton {
namespace {

namespace cpu = tile::cpu;

std::uint64_t monotonic_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void let_others_run() { std::this_thread::yield(); }

// A task is a run of programs, long enough to be worth handing out and short enough to balance the threads. Programs
// that may wait for each other get a thread each if there are enough, however little they do.
void run_programs(const Context& context, const Launch& launch, const Description& kernel, Programs* programs) {
  constexpr Index tasks_per_worker = 64;
  const Index count = launch.programs(), threads = context.threads.count;
  const bool are_all_at_once = launch.is_cooperative || (kernel.may_wait && count <= threads);
  const Index fewest = are_all_at_once ? 1 : ceil_div(cpu::elements_per_worker, kernel.elements + 16);
  const auto team = static_cast<int>(are_all_at_once ? count : std::clamp<Index>(count / fewest, 1, threads));
  const Index per_task = std::max(fewest, count / (tasks_per_worker * team)), tasks = ceil_div(count, per_task);

  Temporaries temporaries(context);
  // The extra line is for the dot units, which read whole vectors.
  const cpu::WorkerScratch scratch(temporaries, team, (kernel.scratch_bytes + line_bytes) / Index{sizeof(float)});
  auto* workers = temporaries.take<Worker>(team);
  bool has_failed = false;
  std::exception_ptr failure;
  for (int i = 0; i < team; ++i) new (workers + i) Worker{scratch[i], team == 1, &has_failed, team > threads};

  const auto fail = [&] {
    if (!__atomic_exchange_n(&has_failed, true, __ATOMIC_RELAXED)) failure = std::current_exception();
  };
  const auto run = [&](Index task, Index worker) {
    if (__atomic_load_n(&has_failed, __ATOMIC_RELAXED)) return;
    try {
      throw_if(programs(launch, workers[worker], {task * per_task, std::min(per_task, count - task * per_task)}),
               kernel);
    } catch (...) {
      fail();
    }
  };
  if (launch.is_cooperative) {
    run_together(count, [&](Index number) { run(number, number); }, fail);
  } else {
    cpu::for_each_task(context, tasks, team, run);
  }
  if (failure) std::rethrow_exception(failure);
}

void run_on_threads(const Context& context, const Launch& launch, const Description& kernel, Programs* programs) {
  launch.failure->capture([&] { run_programs(context, launch, kernel, programs); });
}

const DotUnit* dot_unit_for(FactorType type, DotShape shape) {
  const DotUnit* unit = nullptr;
  Failure().capture([&] {
    if (const auto choose = target_of(Context{}).choose_dot_unit) unit = choose(type, shape);
  });
  return unit;
}

void multiply_blocks(const DotUnit& unit, const PackedDot& dot, Prefetcher& prefetcher) {
  constexpr Index word = sizeof(float);
  cpu::Prefetcher in_product;
  for (Rows rows{}; prefetcher.take(rows);) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    in_product.add({reinterpret_cast<void*>(rows.first), rows.stride / word, 1}, rows.count, rows.bytes / word);
  }
  unit.multiply(dot, in_product);
}

void transpose_block(tile::TileMemory to, tile::TileMemory from) {
  cpu_drivers().stage({from.data, 1, from.stride}, to.rows, to.columns, to.data, to.stride);
}

}  // namespace

void run_module(Entry* entry, const Context& context, Launch launch) {
  static const Library library{run_on_threads,        dot_unit_for,   multiply_blocks, transpose_block,
                               monotonic_nanoseconds, let_others_run, checker()};
  Failure failure;
  launch.library = &library;
  launch.failure = &failure;
  entry(context, launch);
  failure.raise();
}

}  // namespace imbrex::triton
