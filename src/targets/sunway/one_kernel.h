// Compiles both cores' halves of one user's kernel together, as only the simulator allows. imbrex/kernel.h uses it.
#pragma once

#include "imbrex/tile/sunway/attention.h"
#include "imbrex/tile/sunway/gemm.h"
#include "imbrex/tile/sunway/grid.h"
#include "imbrex/tile/sunway/host.h"
#include "imbrex/tile/sunway/rows.h"
#include "targets/sunway/spawn.h"

namespace imbrex {

template <class Body>
struct ChipWithOneKernel {
  using Job = tile::sunway::Job;

  static tile::sunway::Settings settings() { return {}; }

  template <class Which>
  static constexpr int number_of() {
    return std::is_same_v<Which, tile::sunway::PartialSums> ? 1 : 0;
  }

  template <class Epilogue>
  static constexpr int number_of_epilogue() {
    return 0;
  }

  static void run(Job* job) {
    sunway::run_on_chip(*job, [&] { return athread_spawn(enter, job); }, [&] { return athread_spawn_cgs(enter, job); });
  }

  static void enter(void* address) {
    namespace schedules = tile::sunway;
    using tile::Schedule;
    Job job;
    CRTS_dma_get(&job, address, sizeof job);
    if (CRTS_cgn >= job.groups) return;
    if constexpr (Body::schedule == Schedule::map) {
      schedules::map(job, schedules::tile_function<Body>());
    } else if constexpr (Body::schedule == Schedule::rows) {
      if (job.kernel == number_of<schedules::PartialSums>()) return schedules::add_partial_sums(job);
      schedules::RowsSchedule(job, schedules::roles_of(typename Body::Operands{})).run<Body>();
    } else if constexpr (Body::schedule == Schedule::gemm) {
      schedules::gemm(job, schedules::tile_function<Body>());
    } else if constexpr (Body::schedule == Schedule::attention) {
      schedules::attention<kernels::ModifiedAttention<Body>>(job);
    } else {
      schedules::grid<Body>(job);
    }
  }
};

template <class Body>
using SchedulesOf = tile::sunway::Schedules<ChipWithOneKernel<Body>>;
constexpr bool compiles_for_device = false;

}  // namespace imbrex
