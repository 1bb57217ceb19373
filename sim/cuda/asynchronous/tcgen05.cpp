// Tensor memory, and the products into it. A product is done when a warp waits for a commit that follows it.
#include "sim/cuda/asynchronous/instructions.h"
#include "sim/cuda/block.h"

namespace imbrex::sim::cuda {
namespace {

using tile::cuda::blackwell;

TensorMemory& tensor_memory() { return units_for("tcgen05", blackwell, blackwell).tensor_memory; }
unsigned warp_of_thread() { return Block::current().thread().number / warp_width; }

void require_taken(unsigned column, unsigned count) {
  if (column + count > tensor_memory().taken_columns)
    Block::current().fail("it uses tensor memory that it has not taken");
}

struct Lease {
  std::uint32_t* destination;
  std::uint32_t address;
  unsigned columns;
};

void take_for_warp(const Arguments& lanes) {
  TensorMemory& memory = tensor_memory();
  const Lease& lease = *static_cast<Lease*>(lanes[0]);
  const unsigned columns = lease.columns;
  if (!memory.may_take || columns < 32 || columns > TensorMemory::columns || (columns & (columns - 1)) != 0)
    Block::current().fail("tensor memory is taken once, in a power of two from 32 to 512 columns");
  memory.words.assign(std::size_t{TensorMemory::lanes} * TensorMemory::columns, NAN);
  memory.taken_columns = columns;
  memory.owner = warp_of_thread();
  memory.may_take = false;
  std::memset(shared_pointer(tile::cuda::shared_address(lease.destination), 4), 0, 4);
}

void release_for_warp(const Arguments& lanes) {
  TensorMemory& memory = tensor_memory();
  const Lease& lease = *static_cast<Lease*>(lanes[0]);
  if (lease.address != 0 || lease.columns != memory.taken_columns || memory.owner != warp_of_thread())
    Block::current().fail("it releases tensor memory that its warp did not take");
  if (!memory.products.empty()) Block::current().fail("it releases tensor memory with a product in flight");
  memory.words.clear();
  memory.taken_columns = 0;
}

struct Reading {
  std::uint32_t address;
  tile::cuda::Words<8> words;
};

void read_for_warp(const Arguments& lanes) {
  const TensorMemory& memory = tensor_memory();
  const std::uint32_t address = static_cast<Reading*>(lanes[0])->address, first_lane = address >> 16,
                      column = address & 0xffffU;
  require_taken(column, 8);
  if (first_lane != warp_of_thread() % 4 * warp_width)
    Block::current().fail("a warp reads another's lanes of tensor memory");
  for (const TensorProduct& product : memory.products) {
    if (column + 8 > product.column && column < product.column + product.columns)
      Block::current().fail("an accumulator was read before its wait");
  }
  for (unsigned lane = 0; lane < warp_width; ++lane) {
    auto& words = static_cast<Reading*>(lanes[lane])->words;
    std::memcpy(&words, &memory.words[(first_lane + lane) * TensorMemory::columns + column], sizeof words);
  }
}

}  // namespace

void land_tensor_products(std::uint32_t barrier) {
  TensorMemory& memory = Block::current().units().tensor_memory;
  const auto is_awaited = [&](const Pair<Index>& commit) { return commit.first == barrier; };
  if (std::none_of(memory.commits.begin(), memory.commits.end(), is_awaited)) return;
  for (bool is_last = false; !is_last; memory.commits.pop_front()) {
    const Pair<Index> commit = memory.commits.front();
    for (; memory.started - static_cast<Index>(memory.products.size()) < commit.second; memory.products.pop_front()) {
      const TensorProduct& product = memory.products.front();
      accumulate(&memory.words[product.column], TensorMemory::columns, product.a.finish_reading(),
                 product.b.finish_reading(), product.columns, Number::float16, product.adds);
    }
    arrive_at(commit.first);
    is_last = is_awaited(commit);
  }
}

}  // namespace imbrex::sim::cuda

namespace imbrex::tile::cuda {

using sim::cuda::Block;
using sim::cuda::TensorMemory;

void take_tensor_memory(std::uint32_t* address, unsigned columns) {  // NOLINT(readability-non-const-parameter)
  sim::cuda::Lease lease{address, 0, columns};
  Block::current().meet_warp(sim::cuda::take_for_warp, &lease);
}

void release_tensor_memory(std::uint32_t address, unsigned columns) {
  sim::cuda::Lease lease{nullptr, address, columns};
  if (!Block::current().omits(sim::cuda::Omission::Kind::release))
    Block::current().meet_warp(sim::cuda::release_for_warp, &lease);
}

void tcgen05_mma(std::uint32_t sums, std::uint64_t a, std::uint64_t b, std::uint32_t kind, bool adds) {
  TensorMemory& memory = sim::cuda::tensor_memory();
  const sim::cuda::ProductKind shape(kind);
  if (!shape.is_known || shape.rows != TensorMemory::lanes || shape.columns % 16 != 0 || shape.columns < 16 ||
      shape.columns > 256 || shape.a_format != shape.b_format)
    Block::current().fail("an instruction descriptor is not that of a dense product of 128 rows into floats");
  sim::cuda::require_taken(sums, shape.columns);
  const auto type = shape.a_format == 1 ? sim::cuda::Number::bfloat16 : sim::cuda::Number::float16;
  memory.products.push_back({sums,
                             shape.columns,
                             {a, type, shape.transposes_a, 0, shape.rows},
                             {b, type, shape.transposes_b, 0, shape.columns},
                             adds});
  ++memory.started;
  Block::current().device().counters.tcgen05_multiply_adds += Index{shape.rows} * shape.columns * 16;
}

void arrive_after_products(Barrier* barrier) {
  TensorMemory& memory = sim::cuda::tensor_memory();
  memory.commits.push_back({shared_address(barrier), memory.started});
}

Words<8> read_tensor_memory(std::uint32_t address) {
  sim::cuda::Reading reading{address, {}};
  Block::current().meet_warp(sim::cuda::read_for_warp, &reading);
  return reading.words;
}

}  // namespace imbrex::tile::cuda
