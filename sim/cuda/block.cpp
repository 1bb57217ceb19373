#include "sim/cuda/block.h"

#include <algorithm>

namespace imbrex::sim::cuda {
namespace {

thread_local Block* running_block = nullptr;

// Stacks are slow to make, so they are kept.
std::vector<std::unique_ptr<Thread>>& threads_for(int rank, int count) {
  static thread_local std::map<int, std::vector<std::unique_ptr<Thread>>> by_rank;
  auto& threads = by_rank[rank];
  while (threads.size() < static_cast<std::size_t>(count)) {
    threads.push_back(std::make_unique<Thread>());
    threads.back()->number = threads.size() - 1;
  }
  return threads;
}

}  // namespace

Block::Block(Device& device, Cluster& cluster, int rank, tile::cuda::Grid grid, unsigned seed)
    : device_(device),
      cluster_(cluster),
      grid_(grid),
      memory_(device, grid.shared_bytes),
      threads_(threads_for(rank, grid.threads)),
      random_(seed),
      last_lane_first_(seed % 2 == 1) {}

Block& Block::current() { return *running_block; }
void Block::make_current() { running_block = this; }

void Block::start(Index number, const std::function<void()>& kernel) {
  running_ = threads_[0].get();
  number_ = number;
  memory_.poison_shared();
  units_ = {};
  warps_.assign(grid_.threads / warp_width, State::ready);
  for (int i = 0; i < grid_.threads; ++i) {
    Thread& thread = *threads_[i];
    thread.copies.clear();
    thread.groups = thread.omissible = 0;
    thread.fibre.start(kernel);
  }
}

bool Block::advance() {
  make_current();
  bool has_moved = false;
  while (run_ready_warps() || wake_blocked_warp() || (waits_.empty() && pass_barrier())) has_moved = true;
  return has_moved;
}

bool Block::has_ended() const {
  return std::all_of(warps_.begin(), warps_.end(), [](State state) { return state == State::finished; });
}

void Block::check_end() const {
  if (!has_ended()) fail("deadlock" + waits_);
  units_.check_at_exit(*this);
}

// A blocked warp takes its turns among the others, so it may wake soon after its event or long after.
bool Block::run_ready_warps() {
  bool has_moved = false;
  for (; std::count(warps_.begin(), warps_.end(), State::ready) > 0; has_moved = true) {
    const unsigned warp = random_() % warps_.size();
    if (warps_[warp] == State::blocked && try_collective(warp).empty()) warps_[warp] = State::ready;
    for (int burst = 1 << random_() % 4 * 4; burst > 0 && warps_[warp] == State::ready; --burst)
      warps_[warp] = step(warp);
  }
  return has_moved;
}

// One warp's wait can finish work that another, already passed over, is waiting for.
bool Block::wake_blocked_warp() {
  waits_.clear();
  for (unsigned turn = 0; turn < 2 * warps_.size(); ++turn) {
    const unsigned warp = turn % warps_.size();
    if (warps_[warp] != State::blocked) continue;
    const std::string awaited = try_collective(warp);
    if (awaited.empty()) {
      warps_[warp] = State::ready;
      return true;
    }
    if (turn >= warps_.size()) waits_ += ". Warp " + std::to_string(warp) + " waits for " + awaited;
  }
  return false;
}

Arguments Block::arguments_of(unsigned warp) const {
  Arguments arguments{};
  for (unsigned i = 0; i < warp_width; ++i) arguments[i] = threads_[warp * warp_width + i]->arguments;
  return arguments;
}

std::string Block::try_collective(unsigned warp) {
  running_ = threads_[std::size_t{warp} * warp_width].get();
  const Arguments arguments = arguments_of(warp);
  std::string awaited = running_->condition != nullptr ? running_->condition(arguments) : "";
  if (awaited.empty()) running_->waits_in(arguments);
  return awaited;
}

Block::State Block::step(unsigned warp) {
  const auto lane = [&](unsigned number) { return threads_[warp * warp_width + number].get(); };
  for (unsigned i = 0; i < warp_width; ++i) {
    running_ = lane(last_lane_first_ ? warp_width - 1 - i : i);
    running_->fibre.resume();
  }
  memory_.count_conflicts();

  const Thread& first = *lane(0);
  for (unsigned i = 0; i < warp_width; ++i) {
    running_ = lane(i);
    const bool finished = running_->fibre.has_finished();
    if (finished != first.fibre.has_finished() || (!finished && running_->waits_in != first.waits_in))
      fail("deadlock: it and the first lane of its warp wait for different things");
  }
  if (first.fibre.has_finished()) return State::finished;
  if (first.waits_in == nullptr) return State::at_barrier;
  return try_collective(warp).empty() ? State::ready : State::blocked;
}

bool Block::pass_barrier() {
  const auto waiting = std::find(warps_.begin(), warps_.end(), State::at_barrier);
  if (waiting == warps_.end()) return false;
  running_ = threads_[(waiting - warps_.begin()) * warp_width].get();
  if (std::count(warps_.begin(), warps_.end(), State::finished) > 0)
    fail("deadlock: it waits at a barrier that another warp never reached");
  std::fill(warps_.begin(), warps_.end(), State::ready);
  return true;
}

void Block::meet_warp(Collective collective, void* arguments, Condition condition) const {
  running_->waits_in = collective;
  running_->condition = condition;
  running_->arguments = arguments;
  running_->fibre.pause();
}

void Block::meet_block() const { meet_warp(nullptr, nullptr); }

bool Block::omits(Omission::Kind kind) const {
  return kind == device_.omission.kind && running_->omissible++ == device_.omission.number;
}

void Block::fail(const std::string& what) const {
  throw Fault("thread " + std::to_string(running_->number) + " of block " + std::to_string(number_) + ": " + what);
}

}  // namespace imbrex::sim::cuda
