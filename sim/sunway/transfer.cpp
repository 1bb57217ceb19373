// DMA, RMA, and the waits that complete them.
#include <crts.h>

#include <cstring>

#include "imbrex/tile/base.h"
#include "sim/sunway/group.h"

namespace imbrex::sim::sunway {
namespace {

Group& group() { return Group::only(); }

std::uintptr_t offset_in_ldm(const volatile void* address) {
  return reinterpret_cast<std::uintptr_t>(address) - pipes.ldm_start;
}

bool fits(std::uintptr_t offset, std::size_t length, std::uintptr_t taken) {
  return offset < taken && length <= taken - offset;
}

char* local(const volatile void* address, std::size_t length) {
  auto* data = static_cast<char*>(const_cast<void*>(address));
  if (!fits(offset_in_ldm(data), length, pipes.ldm_taken) && !group().running().fibre.has_on_stack(data))
    group().fail("a transfer's buffer or reply word is not in its LDM");
  return data;
}

char* remote(Core& core, const volatile void* address, std::size_t length) {
  const std::uintptr_t offset = offset_in_ldm(address);
  if (core.fibre.has_finished() ||
      !fits(offset, length, &core == &group().running() ? pipes.ldm_taken : core.pipes.ldm_taken))
    group().fail("core " + std::to_string(core.number) + " has not allocated the place that this sends to");
  return core.ldm->bytes + offset;
}

void check_words(const void* to, const void* from, int length, int block, int gap) {
  if ((reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | length | block | gap) % 4 != 0)
    group().fail("an unaligned transfer: addresses and lengths must be multiples of 4 bytes");
  if (length <= 0 || block <= 0 || gap < 0 || length % block != 0)
    group().fail("a transfer's length is not a number of blocks");
}

// A buffer may be read by several transfers at once, but not if one writes it.
Transfer& issue(Core& core, Transfer transfer) {
  for (const Transfer& other : core.in_flight) {
    if ((transfer.fills_ldm || other.fills_ldm) && transfer.overlaps(other))
      group().fail("a buffer of core " + std::to_string(core.number) + " was reused while in flight");
  }
  if (transfer.fills_ldm) {
    std::memset(transfer.ldm, poison, transfer.length);
  } else {
    transfer.bytes.assign(transfer.ldm, transfer.ldm + transfer.length);
    transfer.main.for_each([&](char* row, std::size_t /*offset*/) { std::memset(row, poison, transfer.main.block); });
  }
  return core.in_flight.emplace_back(std::move(transfer));
}

void land(const Transfer& transfer) {
  char* const ldm = transfer.ldm;
  const bool is_untouched =
      transfer.fills_ldm ? *ldm == static_cast<char>(poison) && std::memcmp(ldm, ldm + 1, transfer.length - 1) == 0
                         : std::memcmp(ldm, transfer.bytes.data(), transfer.length) == 0;
  if (!is_untouched) group().fail("a buffer was written while in flight");
  if (transfer.fills_ldm) std::copy(transfer.bytes.begin(), transfer.bytes.end(), ldm);
  transfer.main.for_each([&](char* row, std::size_t offset) {
    transfer.fills_ldm ? std::memcpy(ldm + offset, row, transfer.main.block)
                       : std::memcpy(row, ldm + offset, transfer.main.block);
  });
  *transfer.reply = *transfer.reply + 1;
  Group::advance_to(transfer.done);
}

int start_dma(bool gets, const void* ldm, const void* main, int length, int block, int gap, crts_rply_t* reply) {
  check_words(ldm, main, length, block, gap);
  local(reply, sizeof *reply);
  Core& core = group().running();
  if (offset_in_ldm(main) < ldm_budget || core.fibre.has_on_stack(main)) group().fail("both ends of a DMA are in LDM");
  const auto size = [](int bytes) { return static_cast<std::size_t>(bytes); };
  const Blocks rows{static_cast<char*>(const_cast<void*>(main)), size(length), size(block), size(gap)};
  group().channel().submit(core.number, Group::now(),
                           issue(core, {local(ldm, length), size(length), gets, reply, rows}));
  Group::advance_to(Group::now() + costs().issue.value);
  return 0;
}

// Sends to `count` cores, which are `step` apart.
int start_rma(void* to, const void* from, int length, Pair<crts_rply_t*> replies, int first, int step, int count) {
  check_words(to, from, length, length, 0);
  local(replies.first, sizeof(int));
  const Costs& cost = costs();
  Core& sender = group().running();
  const double cycles =
      (cost.rma_latency.value + length / cost.rma_rate.value) * (count > 1 ? cost.broadcast.value : 1);
  sender.sender_free = std::max(sender.sender_free, Group::now()) + cycles;
  Group::advance_to(Group::now() + cost.issue.value);
  Transfer& sent = issue(sender, {local(from, length), static_cast<std::size_t>(length), false, replies.first});
  sent.done = sender.sender_free;
  for (int i = 0; i < count; ++i) {
    Core& receiver = group().core(first + i * step);
    auto* reply = reinterpret_cast<crts_rply_t*>(remote(receiver, replies.second, sizeof(int)));
    issue(receiver, {remote(receiver, to, length), sent.length, true, reply, {}, sent.bytes, sent.done});
    Group::wake_for_reply(receiver);
  }
  return 0;
}

// Transfers need not finish in order, so the newest lands first.
void wait_for(const crts_rply_t* reply, int count) {
  std::list<Transfer>& in_flight = group().running().in_flight;
  while (*reply < count) {
    const auto newest =
        std::find_if(in_flight.rbegin(), in_flight.rend(), [&](const Transfer& one) { return one.reply == reply; });
    if (newest == in_flight.rend() || newest->done < 0) {
      group().wait(Wait::reply);
    } else {
      land(*newest);
      in_flight.erase(std::next(newest).base());
    }
  }
}

int run_dma(bool gets, const void* ldm, const void* main, int length) {
  crts_rply_t reply = 0;
  start_dma(gets, ldm, main, length, length, 0, &reply);
  wait_for(&reply, 1);
  return 0;
}

}  // namespace
}  // namespace imbrex::sim::sunway

namespace sunway = imbrex::sim::sunway;

int CRTS_dma_iget(void* to, const void* from, int length, crts_rply_t* reply) {
  return sunway::start_dma(true, to, from, length, length, 0, reply);
}
int CRTS_dma_iput(void* to, const void* from, int length, crts_rply_t* reply) {
  return sunway::start_dma(false, from, to, length, length, 0, reply);
}

int CRTS_dma_iget_stride(void* to, const void* from, int length, int block, int gap, crts_rply_t* reply) {
  return sunway::start_dma(true, to, from, length, block, gap, reply);
}

int CRTS_dma_iput_stride(void* to, const void* from, int length, int block, int gap, crts_rply_t* reply) {
  return sunway::start_dma(false, from, to, length, block, gap, reply);
}

int CRTS_dma_get(void* to, const void* from, int length) { return sunway::run_dma(true, to, from, length); }
int CRTS_dma_put(void* to, const void* from, int length) { return sunway::run_dma(false, from, to, length); }
void CRTS_dma_wait_value(crts_rply_t* reply, int count) { sunway::wait_for(reply, count); }

int CRTS_rma_iput(const void* from, crts_rply_t* local_reply, int length, int core, void* to,
                  crts_rply_t* remote_reply) {
  if (core < 0 || core >= sunway::group_cores) sunway::group().fail("there is no core " + std::to_string(core));
  return sunway::start_rma(to, from, length, {local_reply, remote_reply}, core, 0, 1);
}

int CRTS_rma_row_ibcast(void* to, const void* from, int length, crts_rply_t* local_reply, crts_rply_t* remote_reply) {
  return sunway::start_rma(to, from, length, {local_reply, remote_reply}, CRTS_rid * 8, 1, 8);
}

int CRTS_rma_col_ibcast(void* to, const void* from, int length, crts_rply_t* local_reply, crts_rply_t* remote_reply) {
  return sunway::start_rma(to, from, length, {local_reply, remote_reply}, CRTS_cid, 8, 8);
}

void CRTS_rma_wait_value(crts_rply_t* reply, int count) { sunway::wait_for(reply, count); }
