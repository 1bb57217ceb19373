// Compiled with -mhost.
#include "imbrex/tile/sunway/host.h"
#include "targets/sunway/kernels.h"
#include "targets/sunway/spawn.h"
#include "targets/target.h"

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
    run_on_chip(
        *job, [&] { return athread_spawn(slave_imbrex_run, job); },
        [&] { return athread_spawn_cgs(slave_imbrex_run, job); });
  }
};

Services services() {
  Services all;
  all.traits.takes_16_bit_floats = false;
  all.traits.largest_head = tile::sunway::largest_head;
#ifdef IMBREX_SIMULATES_SUNWAY
  all.traits.is_modelled = true;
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
