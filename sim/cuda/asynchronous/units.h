// All that a block has in flight.
#pragma once

#include <array>
#include <deque>
#include <optional>

#include "imbrex/tile/cuda/vocabulary.cuh"
#include "sim/cuda/asynchronous/lines.h"
#include "sim/cuda/asynchronous/operand.h"

namespace imbrex::sim::cuda {

class Block;

// What one instruction of TMA moves: a part of a tensor, or else some adjacent bytes.
struct Box {
  tile::cuda::TensorLayout tensor;
  tile::cuda::Coordinates corner;
  std::uint32_t address;
  Index bytes;
  bool is_flat = false;  // then a store adds floats
  int group = 0;         // of a store
};

struct BarrierState {
  Index arrivals, pending, bytes = 0, phases_done = 0;
  std::vector<Box> loads = {};
  std::map<unsigned, Index> seen = {};  // by warp: how many phases were done at its last wait
};

struct StoreQueue {
  std::deque<Box> boxes;
  int groups = 0;
};

// Registers that products in flight will write. Meanwhile they hold `unfinished_sum`.
struct HiddenAccumulators {
  std::array<tile::cuda::Accumulator*, tile::cuda::warp_width> registers;
  std::vector<float> values;  // 16 rows
  int products = 0;
};

struct WarpProduct {
  const void* sums;
  std::optional<SharedOperand> a;
  std::vector<const tile::cuda::Words<4>*> a_registers;  // by lane
  std::vector<float> a_from_registers;
  SharedOperand b;
  Number type;
  bool adds;
  int group;
};

struct WarpState {
  std::deque<WarpProduct> products;
  std::map<const void*, HiddenAccumulators> hidden;  // by the first lane's registers
  int groups = 0;
  bool is_fenced = false;
  int registers = 0;  // once it has set them
  Index meeting = 0;  // of a named barrier or the cluster's, which it waits to be over
};

struct TensorProduct {
  unsigned column;
  int columns;
  SharedOperand a, b;
  bool adds;
};

struct TensorMemory {
  static constexpr unsigned lanes = 128, columns = 512;

  std::vector<float> words;  // empty while it is not taken
  unsigned taken_columns = 0, owner = 0;
  bool may_take = true;
  std::deque<TensorProduct> products;
  std::deque<Pair<Index>> commits;  // a barrier's address, and how many products were started before it
  Index started = 0;
};

struct Units {
  bool is_in_use = false;  // until then, ordinary accesses are not followed
  SharedLines lines;
  std::map<std::uint32_t, BarrierState> barriers;
  std::map<unsigned, StoreQueue> stores;  // by thread
  std::map<unsigned, WarpState> warps;
  std::map<unsigned, Pair<Index>> named_barriers;  // the threads that have arrived so far, and those of one meeting
  int spare_registers = 0;
  TensorMemory tensor_memory;

  void check_at_exit(const Block& block) const;
};

// Returns the running block's units. It must be on one of these architectures.
Units& units_for(const char* instruction, int oldest, int newest = tile::cuda::any_later);
WarpState& running_warp();

// A NaN whose payload survives arithmetic, so that a sum read too early is known when it is stored.
constexpr std::uint32_t unfinished_sum = 0x7fea5a00U;
void refuse_unfinished_sums(const void* values, int bytes);

// What a wait on a barrier brings about.
void land_loads(BarrierState& barrier);
void land_tensor_products(std::uint32_t barrier);
void arrive_at(std::uint32_t barrier);

}  // namespace imbrex::sim::cuda
