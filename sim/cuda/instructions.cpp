// Everything but the Tensor Cores.
#include "sim/cuda/instructions.h"

#include "sim/cuda/asynchronous/instructions.h"
#include "sim/cuda/block.h"
#include "sim/cuda/layouts.h"

namespace imbrex::sim::cuda {
namespace {

using tile::cuda::chunk_bytes;
using tile::cuda::Words;

void admit(const Access& access) {
  Block& block = Block::current();
  if (const char* wrong = block.memory().admit(access, block.thread().number % warp_width))
    block.fail((access.writes ? "a write of " : "a read of ") + std::to_string(access.bytes) + " bytes " + wrong);
}

struct MatrixLoad {
  const void* row;
  std::uint16_t values[8];
};

template <bool Transposed>
void load_for_warp(const Arguments& lanes) {
  ++Block::current().device().counters.matrix_loads;
  for (int lane = 0; lane < warp_width; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Cell cell = cell_of_load(lane, value, Transposed);
      const auto* row = static_cast<const std::uint16_t*>(static_cast<MatrixLoad*>(lanes[cell.row])->row);
      std::memcpy(&static_cast<MatrixLoad*>(lanes[lane])->values[value], row + cell.column, 2);
    }
  }
}

struct MatrixStore {
  void* row;
  std::uint16_t values[8];
};

void store_for_warp(const Arguments& lanes) {
  for (int lane = 0; lane < warp_width; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Cell cell = cell_of_load(lane, value, false);
      auto* row = static_cast<std::uint16_t*>(static_cast<MatrixStore*>(lanes[cell.row])->row);
      std::memcpy(row + cell.column, &static_cast<MatrixStore*>(lanes[lane])->values[value], 2);
    }
  }
}

struct Shuffle {
  std::uint32_t given;
  unsigned source;
  std::uint32_t taken;
};

void shuffle_for_warp(const Arguments& lanes) {
  for (int lane = 0; lane < warp_width; ++lane) {
    auto& own = *static_cast<Shuffle*>(lanes[lane]);
    own.taken = static_cast<Shuffle*>(lanes[own.source % warp_width])->given;
  }
}

void ballot_for_warp(const Arguments& lanes) {
  std::uint32_t votes = 0;
  for (int lane = 0; lane < warp_width; ++lane) votes |= *static_cast<std::uint32_t*>(lanes[lane]) << lane;
  for (void* lane : lanes) *static_cast<std::uint32_t*>(lane) = votes;
}

}  // namespace

void check_access(const void* address, int bytes, const void* written) {
  admit({address, bytes, bytes, written != nullptr});
  Block& block = Block::current();
  if (!block.units().is_in_use) return;
  block.units().lines.touch(address, written != nullptr);
  if (written != nullptr) refuse_unfinished_sums(written, bytes);
}

void store(void* to, const void* from, int bytes) {
  check_access(to, bytes, from);
  std::memcpy(to, from, bytes);
  if (Block::current().device().injected != InjectedFault::wrong) return;
  static_cast<unsigned char*>(to)[bytes - 1] ^= 0xc0U;  // the sign, and the top of the exponent
  Block::current().device().injected = InjectedFault::none;
}

void land_copies(int pending_groups) {
  const Block& block = Block::current();
  if (block.omits(Omission::Kind::wait)) return;
  auto& copies = block.thread().copies;
  for (; !copies.empty() && copies.front().group < block.thread().groups - pending_groups; copies.pop_front()) {
    const Copy& copy = copies.front();
    std::memset(copy.to, 0, chunk_bytes);
    if (copy.bytes > 0) std::memcpy(copy.to, copy.from, copy.bytes);
  }
}

Words<4> load_matrices(const void* row, bool transposed) {
  if (Block::current().device().architecture < tile::cuda::turing) Block::current().fail("ldmatrix needs sm_75");
  admit({row, chunk_bytes, chunk_bytes, false, Space::shared});
  MatrixLoad load{row, {}};
  Block::current().meet_warp(transposed ? load_for_warp<true> : load_for_warp<false>, &load);
  Words<4> words{};
  std::memcpy(&words, load.values, sizeof words);
  return words;
}

}  // namespace imbrex::sim::cuda

namespace imbrex::tile::cuda {

using sim::cuda::Block;
using sim::cuda::Space;

unsigned thread_number() { return Block::current().thread().number; }
unsigned block_threads() { return Block::current().grid().threads; }
Index block_number() { return Block::current().number(); }
Index grid_blocks() { return Block::current().grid().blocks; }
char* shared_memory() { return Block::current().memory().shared(); }

void sync_block() {
  if (!Block::current().omits(sim::cuda::Omission::Kind::barrier)) Block::current().meet_block();
}

std::uint32_t shuffle(std::uint32_t word, unsigned lane) {
  sim::cuda::Shuffle exchange{word, lane, 0};
  Block::current().meet_warp(sim::cuda::shuffle_for_warp, &exchange);
  return exchange.taken;
}

float shuffle_xor(float x, int distance) { return from_bits(shuffle(to_bits(x), thread_number() ^ distance)); }

void store_matrices(void* row, Words<4> from) {
  sim::cuda::units_for("stmatrix", hopper);
  sim::cuda::shared_pointer(shared_address(row), chunk_bytes);
  sim::cuda::check_access(row, chunk_bytes, &from);
  sim::cuda::MatrixStore matrices{row, {}};
  std::memcpy(matrices.values, &from, sizeof from);
  Block::current().meet_warp(sim::cuda::store_for_warp, &matrices);
}

std::uint32_t ballot(bool vote) {
  std::uint32_t votes = vote ? 1 : 0;
  Block::current().meet_warp(sim::cuda::ballot_for_warp, &votes);
  return votes;
}

void trap(const char* message) { throw std::out_of_range(message); }

void copy_async(void* shared, const void* global, int bytes) {
  const Block& block = Block::current();
  if (block.device().architecture < ampere) block.fail("cp.async needs sm_80");
  if (bytes < 0 || bytes > chunk_bytes) block.fail("cp.async was given " + std::to_string(bytes) + " bytes");
  sim::cuda::admit({shared, chunk_bytes, chunk_bytes, true, Space::shared});
  if (bytes > 0) sim::cuda::admit({global, bytes, chunk_bytes, false, Space::global});
  if (reinterpret_cast<std::uintptr_t>(global) % chunk_bytes != 0) block.fail("cp.async's unread source is misaligned");
  std::memset(shared, sim::poison, chunk_bytes);
  block.thread().copies.push_back({shared, global, bytes, block.thread().groups});
}

void commit_copies() { ++Block::current().thread().groups; }

float fast_exp2(float x) {
  sim::cuda::refuse_unfinished_sums(&x, sizeof x);
  return x < -126 ? 0.F : std::exp2(x);
}

std::uint32_t round_to_tf32(float x) { return std::isnan(x) ? 0x7fffe000U : (to_bits(x) + 0x1000U) & ~0x1fffU; }

std::uint32_t narrow(BFloat16 /*type*/, Pair<float> pair) {
  sim::cuda::refuse_unfinished_sums(&pair, sizeof pair);
  return BFloat16::narrow(pair.first) | BFloat16::narrow(pair.second) << 16;
}

std::uint32_t narrow(Float16 /*type*/, Pair<float> pair) {
  sim::cuda::refuse_unfinished_sums(&pair, sizeof pair);
  return Float16::narrow(pair.first) | Float16::narrow(pair.second) << 16;
}

float widen(Float16 half) { return static_cast<float>(half); }

}  // namespace imbrex::tile::cuda
