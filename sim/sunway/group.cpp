#include "sim/sunway/group.h"

#include <crts.h>

#include <cmath>
#include <cstring>

namespace imbrex::sim::sunway {

Pipes pipes;

namespace {

constexpr std::size_t block_alignment = 16;

const char* describe(Wait reason) {
  switch (reason) {
    case Wait::array: return "at the array's barrier";
    case Wait::row: return "at its row's barrier";
    case Wait::column: return "at its column's barrier";
    default: return "for a reply";
  }
}

double clock_of(const Pipes& its) { return static_cast<double>(std::max(its.arithmetic, its.ldm)); }

void set_clock(Pipes& its, double cycle) { its.arithmetic = its.ldm = std::llround(std::max(cycle, clock_of(its))); }

}  // namespace

Group::Group() : memory_(group_cores) {
  for (int i = 0; i < group_cores; ++i) {
    cores_[i].number = i;
    cores_[i].ldm = &memory_[i];
  }
}

Group& Group::only() {
  static Group group;
  return group;
}

double Group::run(int number, const std::function<void()>& kernel) {
  const Costs& cost = costs();
  number_ = number;
  channel_ = {};
  for (Core& core : cores_) {
    core.pipes = {0,
                  0,
                  std::llround(cost.arithmetic.value),
                  std::llround(cost.division.value),
                  std::llround(cost.ldm_access.value),
                  reinterpret_cast<std::uintptr_t>(core.ldm),
                  0};
    core.waits_for = Wait::nothing;
    core.in_flight.clear();
    core.sender_free = 0;
    core.fibre.start(kernel);
  }
  for (bool moves = true; moves;) {
    if (run_ready_cores()) continue;
    const std::vector<int> served = channel_.advance();
    for (const int core : served) wake_for_reply(cores_[core]);
    moves = !served.empty();
  }

  double cycles = 0;
  for (Core& core : cores_) {
    running_ = &core;
    if (!core.fibre.has_finished()) fail(std::string("deadlock: it waits ") + describe(core.waits_for));
    cycles = std::max(cycles, clock_of(core.pipes));
  }
  return cycles;
}

// Runs them in another order each time, so that no core is always ahead.
bool Group::run_ready_cores() {
  bool ran = false;
  ++turn_;
  for (unsigned i = 0; i < group_cores; ++i) {
    Core& core = cores_[(i * (2 * turn_ + 1) + 5 * turn_) % group_cores];
    if (core.waits_for != Wait::nothing || core.fibre.has_finished()) continue;
    resume(core);
    ran = true;
  }
  return ran;
}

void Group::resume(Core& core) {
  running_ = &core;
  pipes = core.pipes;
  core.fibre.resume();
  core.pipes = pipes;
  if (core.fibre.has_finished() && !core.in_flight.empty()) fail("it ended with a transfer that it never waited for");
}

double Group::now() { return clock_of(pipes); }
void Group::advance_to(double cycle) { set_clock(pipes, cycle); }

void Group::wait(Wait reason) const {
  running_->waits_for = reason;
  running_->fibre.pause();
}

void Group::wake_for_reply(Core& core) {
  if (core.waits_for == Wait::reply) core.waits_for = Wait::nothing;
}

void Group::meet(Wait barrier) {
  const int self = running_->number;
  const auto is_other_member = [&](const Core& core) {
    return core.number != self && (barrier == Wait::array ||
                                   (barrier == Wait::row ? core.number / 8 == self / 8 : core.number % 8 == self % 8));
  };
  double last = now();
  for (const Core& core : cores_) {
    if (!is_other_member(core)) continue;
    if (core.waits_for != barrier) return wait(barrier);
    last = std::max(last, clock_of(core.pipes));
  }
  advance_to(last + costs().barrier.value);
  for (Core& core : cores_) {
    if (!is_other_member(core)) continue;
    set_clock(core.pipes, now());
    core.waits_for = Wait::nothing;
  }
}

void Group::fail(const std::string& what) const {
  throw Fault("core " + std::to_string(running_->number) + " of group " + std::to_string(number_) + ": " + what);
}

int core_number() { return Group::only().running().number; }
int group_number() { return Group::only().number(); }

void check_stack(const void* address) {
  if (!Group::only().running().fibre.has_on_stack(address))
    Group::only().fail("a direct access to main memory, or to LDM that it has not allocated");
}

void refuse_misaligned_vector() { Group::only().fail("a misaligned vector"); }

}  // namespace imbrex::sim::sunway

namespace sunway = imbrex::sim::sunway;

void CRTS_ssync_array() { sunway::Group::only().meet(sunway::Wait::array); }
void CRTS_ssync_row() { sunway::Group::only().meet(sunway::Wait::row); }
void CRTS_ssync_col() { sunway::Group::only().meet(sunway::Wait::column); }

void* ldm_malloc(std::size_t bytes) {
  const sunway::Group& group = sunway::Group::only();
  const std::size_t first =
      (sunway::pipes.ldm_taken + sunway::block_alignment - 1) / sunway::block_alignment * sunway::block_alignment;
  if (bytes > sunway::ldm_budget - first)
    group.fail("LDM overflow: " + std::to_string(bytes) + " bytes on top of " + std::to_string(first));
  sunway::pipes.ldm_taken = first + bytes;
  return std::memset(group.running().ldm->bytes + first, imbrex::sim::poison, bytes);
}

void ldm_free(void* block, std::size_t /*bytes*/) {
  sunway::pipes.ldm_taken = static_cast<char*>(block) - sunway::Group::only().running().ldm->bytes;
}
