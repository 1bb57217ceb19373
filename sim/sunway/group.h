// A group's 64 compute cores. Each has its own clock, and runs until it has to wait.
#pragma once

#include <list>
#include <string>

#include "sim/fibre.h"
#include "sim/sunway/channel.h"
#include "sim/sunway/model.h"
#include "sim/sunway/pipes.h"

namespace imbrex::sim::sunway {

enum class Wait : std::uint8_t { nothing, reply, array, row, column };

struct Core {
  struct alignas(128) Ldm {
    char bytes[ldm_budget];
  };

  Fibre fibre;
  int number = 0;
  Ldm* ldm = nullptr;
  Pipes pipes;  // while another core runs
  Wait waits_for = Wait::nothing;
  std::list<Transfer> in_flight;
  double sender_free = 0;
};

// Groups share nothing, so one object stands for each in turn.
class Group {
 public:
  static Group& only();

  // Returns the cycles that it took.
  double run(int number, const std::function<void()>& kernel);

  int number() const { return number_; }
  Core& core(int number) { return cores_[number]; }
  Channel& channel() { return channel_; }

  // These are for the running core.
  Core& running() const { return *running_; }
  static double now();
  static void advance_to(double cycle);
  void wait(Wait reason) const;
  void meet(Wait barrier);
  [[noreturn]] void fail(const std::string& what) const;

  static void wake_for_reply(Core& core);

 private:
  Group();

  bool run_ready_cores();
  void resume(Core& core);

  std::vector<Core::Ldm> memory_;
  std::array<Core, group_cores> cores_;
  Channel channel_;
  Core* running_ = nullptr;
  int number_ = 0;
  unsigned turn_ = 0;
};

}  // namespace imbrex::sim::sunway
