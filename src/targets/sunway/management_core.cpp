// Compiled with -mhost.
#include <athread.h>

#include <mutex>

#include "imbrex/tile/sunway/host.h"
#include "targets/sunway/kernels.h"
#include "targets/target.h"

#ifdef IMBREX_SIMULATES_SUNWAY
#include "sim/sunway/model.h"
#endif

namespace imbrex::sunway {
namespace {

struct Chip {
  static tile::sunway::Settings& settings() {
    static tile::sunway::Settings chosen;
    return chosen;
  }

  template <class Body>
  static constexpr int number_of() {
    return place_in<Body>(Bodies{});
  }

  template <class Epilogue>
  static constexpr int number_of_epilogue() {
    return Bodies::size + place_in<Epilogue>(Epilogues{});
  }

  static void run(tile::sunway::Job* job) {
    static std::mutex one_at_a_time;
    const std::lock_guard<std::mutex> lock(one_at_a_time);
    [[maybe_unused]] static const int ready = athread_init_cgs();
    const bool alone = job->groups == 1;
    const int status = alone ? athread_spawn(slave_imbrex_run, job) : athread_spawn_cgs(slave_imbrex_run, job);
    if (status != 0 || (alone ? athread_join() : athread_join_cgs()) != 0)
      throw std::runtime_error("imbrex could not run its kernel on the compute cores");
  }
};

Services services() {
  Services all;
#ifdef IMBREX_SIMULATES_SUNWAY
  all.modelled_seconds = sim::sunway::modelled_seconds;
  all.set_model = [](const ModelSettings& settings) {
    if (settings.groups < 1 || settings.groups > tile::sunway::most_groups)
      throw std::out_of_range("the chip has 1 to 6 groups");
    sim::sunway::double_costs(settings.doubled_costs);
    Chip::settings() = {settings.groups, settings.double_buffers};
  };
  all.assumed_costs = sim::sunway::assumed_costs;
#endif
  return all;
}

}  // namespace
}  // namespace imbrex::sunway

const imbrex::Target* imbrex_target() {
  static const imbrex::Target target{imbrex::tile::sunway::Schedules<imbrex::sunway::Chip>{},
                                     imbrex::sunway::services()};
  return &target;
}
