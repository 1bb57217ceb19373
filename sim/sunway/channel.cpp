#include "sim/sunway/channel.h"

#include <algorithm>
#include <limits>

#include "sim/sunway/model.h"

namespace imbrex::sim::sunway {
namespace {

// Counts a transfer in whole lines. Writing part of one means reading it first, and more.
double lines_of(const Blocks& main, bool writes) {
  double lines = 0;
  main.for_each([&](const char* row, std::size_t /*offset*/) {
    const auto begin = reinterpret_cast<std::uintptr_t>(row), end = begin + main.block;
    const std::uintptr_t touched = (end - 1) / line_bytes - begin / line_bytes + 1;
    const std::uintptr_t partial =
        std::min<std::uintptr_t>(touched, (begin % line_bytes != 0 ? 1 : 0) + (end % line_bytes != 0 ? 1 : 0));
    lines +=
        static_cast<double>(touched) + (writes ? static_cast<double>(partial) * (costs().partial_line.value - 1) : 0);
  });
  return main.gap > 0 ? lines * costs().strided_line.value : lines;
}

}  // namespace

void Channel::submit(int core, double cycle, Transfer& transfer) {
  const Costs& cost = costs();
  const bool writes = !transfer.fills_ldm;
  const double per_line = line_bytes * cost.hertz.value / (writes ? cost.write_rate : cost.read_rate).value;
  const double latency = (writes ? cost.small_write : cost.small_read).value - per_line;
  queues_[core].push_back({cycle, lines_of(transfer.main, writes) * per_line, latency, &transfer});
}

std::vector<int> Channel::advance() {
  constexpr double never = std::numeric_limits<double>::infinity(), nothing = 1e-6;
  std::vector<int> finished;
  while (finished.empty()) {
    double least_work = never, next_arrival = never;
    int active[group_cores], count = 0;
    for (int core = 0; core < group_cores; ++core) {
      if (queues_[core].empty()) continue;
      const Request& request = queues_[core].front();
      if (request.issued > now_) {
        next_arrival = std::min(next_arrival, request.issued);
      } else {
        least_work = std::min(least_work, request.work_left);
        active[count++] = core;
      }
    }
    if (count == 0 && next_arrival == never) break;
    const bool is_interrupted = count == 0 || next_arrival < now_ + least_work * count;
    const double each = is_interrupted ? (next_arrival - now_) / std::max(count, 1) : least_work;
    now_ = is_interrupted ? next_arrival : now_ + least_work * count;
    for (int i = 0; i < count; ++i) {
      Request& request = queues_[active[i]].front();
      request.work_left -= each;
      if (request.work_left > nothing) continue;
      request.transfer->done = now_ + request.latency;
      queues_[active[i]].pop_front();
      finished.push_back(active[i]);
    }
  }
  return finished;
}

}  // namespace imbrex::sim::sunway
