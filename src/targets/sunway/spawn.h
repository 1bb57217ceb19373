// Starts the compute cores, and waits for them.
#pragma once

#include <athread.h>

#include <mutex>
#include <stdexcept>

#include "imbrex/tile/sunway/jobs.h"

#ifdef IMBREX_SIMULATES_SUNWAY
#include "sim/sunway/model.h"
#endif

namespace imbrex::sunway {

inline std::mutex& chip_mutex() {
#ifdef IMBREX_SIMULATES_SUNWAY
  return sim::sunway::chip_mutex();  // which users' modules share
#else
  static std::mutex mutex;
  return mutex;
#endif
}

// The vendor's spawn is a macro that takes the entry by name, so the caller makes that call.
template <class Spawn, class SpawnOnAll>
void run_on_chip(const tile::sunway::Job& job, Spawn spawn, SpawnOnAll spawn_on_all) {
  const std::lock_guard<std::mutex> lock(chip_mutex());
  [[maybe_unused]] static const int ready = athread_init_cgs();
  const bool failed =
      job.groups == 1 ? spawn() != 0 || athread_join() != 0 : spawn_on_all() != 0 || athread_join_cgs() != 0;
  if (failed) throw std::runtime_error("imbrex could not run its kernel on the compute cores");
}

}  // namespace imbrex::sunway
