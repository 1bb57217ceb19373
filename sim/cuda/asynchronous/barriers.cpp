// `mbarrier`, named barriers, the cluster's barrier and `setmaxnreg`: all that can make one warp wait for another.
#include "sim/cuda/asynchronous/instructions.h"
#include "sim/cuda/cluster.h"

namespace imbrex::sim::cuda {
namespace {

using tile::cuda::hopper;

void nothing(const Arguments& /*lanes*/) {}

BarrierState& barrier_at(std::uint32_t address) {
  Units& units = units_for("mbarrier", hopper);
  const auto found = units.barriers.find(address);
  if (found == units.barriers.end()) Block::current().fail("it uses a barrier that has not been initialised");
  return found->second;
}

void finish_phase_if_due(BarrierState& barrier) {
  if (barrier.pending > 0 || barrier.bytes != 0) return;
  barrier.pending = barrier.arrivals;
  ++barrier.phases_done;
}

struct PhaseWait {
  std::uint32_t barrier;
  unsigned parity;
};

std::string phase_awaited(const Arguments& lanes) {
  const auto& [address, parity] = *static_cast<PhaseWait*>(lanes[0]);
  BarrierState& barrier = barrier_at(address);
  if (barrier.phases_done % 2 == parity) land_tensor_products(address);
  if (barrier.phases_done % 2 == parity && barrier.pending == 0) {
    land_loads(barrier);
    if (barrier.bytes < 0)
      Block::current().fail("a wrong byte count: " + std::to_string(-barrier.bytes) + " more came than were expected");
    finish_phase_if_due(barrier);
  }
  if (barrier.phases_done % 2 != parity) return "";
  return barrier.pending > 0 ? "arrivals at a barrier, perhaps in the wrong phase"
                             : std::to_string(barrier.bytes) + " bytes that no load brings: a wrong byte count";
}

void note_phase(const Arguments& lanes) {
  BarrierState& barrier = barrier_at(static_cast<PhaseWait*>(lanes[0])->barrier);
  const auto [seen, is_first] = barrier.seen.try_emplace(Block::current().thread().number / warp_width, 0);
  if (!is_first && seen->second == barrier.phases_done)
    Block::current().fail("a wrong phase: the warp has already waited for this one");
  seen->second = barrier.phases_done;
}

struct Meeting {
  unsigned number, threads;
};

void join_meeting(const Arguments& lanes) {
  const auto& [number, threads] = *static_cast<Meeting*>(lanes[0]);
  auto& [arrivals, each] = Block::current().units().named_barriers[number];
  each = threads;
  running_warp().meeting = arrivals / threads;
  arrivals += warp_width;
}

std::string meeting_awaited(const Arguments& lanes) {
  const auto& [number, threads] = *static_cast<Meeting*>(lanes[0]);
  return Block::current().units().named_barriers[number].first / threads > running_warp().meeting ? ""
                                                                                                  : "a named barrier";
}

void join_cluster(const Arguments& /*lanes*/) {
  units_for("barrier.cluster", hopper);
  Cluster& cluster = Block::current().cluster();
  running_warp().meeting = cluster.arrivals / cluster.threads();
  cluster.arrivals += warp_width;
}

std::string cluster_awaited(const Arguments& /*lanes*/) {
  const Cluster& cluster = Block::current().cluster();
  return cluster.arrivals / cluster.threads() > running_warp().meeting ? "" : "the cluster's barrier";
}

struct RegisterChange {
  int count;
  bool raises;
};

// A kernel starts with as many as its threads can each have.
int registers_held() {
  return running_warp().registers > 0 ? running_warp().registers : (64 << 10) / Block::current().grid().threads / 8 * 8;
}

std::string registers_awaited(const Arguments& lanes) {
  const auto& [count, raises] = *static_cast<RegisterChange*>(lanes[0]);
  const Units& units = units_for("setmaxnreg", hopper);
  if (count % 8 != 0 || count < 24 || count > 256 || (raises ? count < registers_held() : count > registers_held()))
    Block::current().fail("setmaxnreg was given " + std::to_string(count));
  return count - registers_held() <= units.spare_registers ? "" : "registers that no other warp gives up";
}

void change_registers(const Arguments& lanes) {
  const int count = static_cast<RegisterChange*>(lanes[0])->count;
  Block::current().units().spare_registers -= count - registers_held();
  running_warp().registers = count;
}

}  // namespace

void arrive_at(std::uint32_t barrier) {
  BarrierState& state = barrier_at(barrier);
  if (--state.pending < 0) Block::current().fail("a wrong phase: a barrier has more arrivals than it counts");
  if (state.pending == 0 && state.bytes == 0 && !state.loads.empty())
    Block::current().fail("a wrong byte count: a phase ends while its loads are in flight");
  finish_phase_if_due(state);
}

void set_registers(int count, bool raises) {
  RegisterChange change{count, raises};
  Block::current().meet_warp(change_registers, &change, registers_awaited);
}

}  // namespace imbrex::sim::cuda

namespace imbrex::tile::cuda {

using sim::cuda::Block;
using Omitted = sim::cuda::Omission::Kind;

std::uint32_t shared_address(const void* pointer) {
  return sim::cuda::first_shared_address + (static_cast<const char*>(pointer) - Block::current().memory().shared());
}

void sync_warp() { Block::current().meet_warp(sim::cuda::nothing, nullptr); }

void arrive_among_some(unsigned number, unsigned threads) {
  sim::cuda::Meeting meeting{number, threads};
  Block::current().meet_warp(sim::cuda::join_meeting, &meeting);
}

void sync_some(unsigned number, unsigned threads) {
  if (Block::current().omits(Omitted::barrier)) return;
  arrive_among_some(number, threads);
  sim::cuda::Meeting meeting{number, threads};
  Block::current().meet_warp(sim::cuda::nothing, &meeting, sim::cuda::meeting_awaited);
}

void sync_cluster() {
  if (Block::current().omits(Omitted::barrier)) return;
  Block::current().meet_warp(sim::cuda::join_cluster, nullptr);
  Block::current().meet_warp(sim::cuda::nothing, nullptr, sim::cuda::cluster_awaited);
}

void init_barrier(Barrier* barrier, unsigned arrivals) {
  sim::cuda::Units& units = sim::cuda::units_for("mbarrier", hopper);
  sim::cuda::shared_pointer(shared_address(barrier), sizeof *barrier);
  units.lines.touch(barrier, true);
  units.barriers.insert_or_assign(shared_address(barrier), sim::cuda::BarrierState{arrivals, arrivals});
}

void arrive(Barrier* barrier) { sim::cuda::arrive_at(shared_address(barrier)); }

void arrive_in_block(Barrier* barrier, unsigned rank) {
  const std::uint32_t address = shared_address(barrier);
  Block::current().cluster().visit(rank, [&](Block& /*block*/) { sim::cuda::arrive_at(address); });
}

void arrive_expecting(Barrier* barrier, unsigned bytes) {
  sim::cuda::barrier_at(shared_address(barrier)).bytes += bytes;
  arrive(barrier);
}

void wait_for_phase(Barrier* barrier, unsigned parity) {
  sim::cuda::PhaseWait wait{shared_address(barrier), parity};
  if (!Block::current().omits(Omitted::phase_wait))
    Block::current().meet_warp(sim::cuda::note_phase, &wait, sim::cuda::phase_awaited);
}

void fence_proxy() {
  if (!Block::current().omits(Omitted::proxy_fence)) sim::cuda::units_for("fence.proxy.async", hopper).lines.fence();
}

}  // namespace imbrex::tile::cuda
