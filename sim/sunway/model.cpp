#include "sim/sunway/model.h"

#include <athread.h>

#include <utility>

#include "sim/sunway/group.h"

namespace imbrex::sim::sunway {
namespace {

constexpr int chip_groups = 6;

Costs current_costs;
double elapsed_cycles = 0;

struct Spawned {
  std::function<void()> kernel;
  int groups = 0;
} spawned;

int spawn(void (*kernel)(void*), void* argument, int groups) {
  if (spawned.groups > 0) throw Fault("a kernel was spawned before the last was joined");
  spawned = {[=] { kernel(argument); }, groups};
  return 0;
}

int join(int groups) {
  if (std::exchange(spawned.groups, 0) != groups) throw Fault("a join does not match the spawn");
  double slowest = 0;
  for (int group = 0; group < groups; ++group) slowest = std::max(slowest, Group::only().run(group, spawned.kernel));
  elapsed_cycles += costs().launch.value + slowest;
  return 0;
}

}  // namespace

const Costs& costs() { return current_costs; }
double modelled_seconds() { return elapsed_cycles / costs().hertz.value; }

std::vector<std::string> assumed_costs() {
  std::vector<std::string> names;
  current_costs.for_each([&](const Constant& constant) {
    if (constant.basis == Basis::assumed) names.emplace_back(constant.name);
  });
  return names;
}

void double_costs(const std::vector<std::string>& names) {
  Costs changed;
  for (const std::string& name : names) {
    const std::vector<std::string> known = assumed_costs();
    if (std::find(known.begin(), known.end(), name) == known.end())
      throw std::out_of_range("no assumed cost is called " + name);
    changed.for_each([&](Constant& constant) { constant.value *= name == constant.name ? 2 : 1; });
  }
  current_costs = changed;
}

std::mutex& chip_mutex() {
  static std::mutex mutex;
  return mutex;
}

}  // namespace imbrex::sim::sunway

namespace sunway = imbrex::sim::sunway;

int athread_init() { return 0; }
int athread_spawn(void (*kernel)(void*), void* argument) { return sunway::spawn(kernel, argument, 1); }
int athread_join() { return sunway::join(1); }

int athread_init_cgs() { return 0; }
int athread_spawn_cgs(void (*kernel)(void*), void* argument) {
  return sunway::spawn(kernel, argument, sunway::chip_groups);
}
int athread_join_cgs() { return sunway::join(sunway::chip_groups); }
