// A group's path to main memory. Each core's transfers take it in order, and the cores that want it share it equally.
#pragma once

#include <array>
#include <deque>

#include "sim/sunway/transfer.h"

namespace imbrex::sim::sunway {

constexpr int group_cores = 64;

class Channel {
 public:
  void submit(int core, double cycle, Transfer& transfer);

  // Goes on until some transfers are done, and returns their cores. Every core must be waiting, so that none can
  // still submit an earlier one. Returns none if it is idle.
  std::vector<int> advance();

 private:
  struct Request {
    double issued, work_left, latency;
    Transfer* transfer;
  };

  std::array<std::deque<Request>, group_cores> queues_;
  double now_ = 0;
};

}  // namespace imbrex::sim::sunway
