#include <chrono>
#include <exception>
#include <stdexcept>
#include <string>
#include <utility>

#include "imbrex/compiled.h"
#include "imbrex/tile/cpu/drivers.h"
#include "jit/triton/library.h"

namespace imbrex::triton {

namespace cpu = tile::cpu;

void throw_failure(const char* what, const char* kernel, Ids program) {
  const auto [x, y, z] = program.of;
  throw std::runtime_error(what + (", in program (" + std::to_string(x) + ", " + std::to_string(y) + ", ") +
                           std::to_string(z) + ") of " + kernel);
}

std::uint64_t monotonic_nanoseconds() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

// A task is a run of programs, long enough to be worth handing out and short enough to balance the threads.
void run_on_threads(const Context& context, const Launch& launch, const Description& kernel, Programs* programs) {
  constexpr Index tasks_per_worker = 64;
  const Index count = launch.programs(), fewest = ceil_div(cpu::elements_per_worker, kernel.elements + 16);
  const auto team = static_cast<int>(std::clamp<Index>(count / fewest, 1, context.threads.count));
  const Index per_task = std::max(fewest, count / (tasks_per_worker * team)), tasks = ceil_div(count, per_task);

  Temporaries temporaries(context);
  // The extra line is for the micro-kernel, which reads whole vectors.
  const cpu::WorkerScratch scratch(temporaries, team, (kernel.scratch_bytes + line_bytes) / Index{sizeof(float)});
  auto* workers = temporaries.take<Worker>(team);
  bool has_failed = false;
  std::exception_ptr failure;
  for (int i = 0; i < team; ++i) new (workers + i) Worker{scratch[i], team == 1, &has_failed};

  cpu::for_each_task(context, tasks, team, [&](Index task, int worker) {
    if (__atomic_load_n(&has_failed, __ATOMIC_RELAXED)) return;
    try {
      programs(launch, kernel.name, workers[worker], {task * per_task, std::min(per_task, count - task * per_task)});
    } catch (...) {
      if (!__atomic_exchange_n(&has_failed, true, __ATOMIC_RELAXED)) failure = std::current_exception();
    }
  });
  if (failure) std::rethrow_exception(failure);
}

void multiply_blocks(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b, Prefetcher& prefetcher) {
  constexpr Index word = sizeof(float);
  cpu::Prefetcher in_product;
  for (Rows rows{}; prefetcher.take(rows);) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    in_product.add({reinterpret_cast<void*>(rows.first), rows.stride / word, 1}, rows.count, rows.bytes / word);
  }
  cpu_drivers().multiply(c, a, b, in_product);
}

void transpose_block(tile::TileMemory to, tile::TileMemory from) {
  cpu_drivers().stage({from.data, 1, from.stride}, to.rows, to.columns, to.data, to.stride);
}

}  // namespace imbrex::triton
