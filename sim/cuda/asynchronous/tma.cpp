// Tensor maps, and TMA's copies.
#include "sim/cuda/asynchronous/instructions.h"
#include "sim/cuda/cluster.h"

namespace imbrex::sim::cuda {
namespace {

using tile::cuda::chunk_bytes;
using tile::cuda::TensorLayout;

Box box_of(const tile::cuda::TensorMap& map, tile::cuda::Coordinates corner, const void* shared) {
  units_for("TMA", tile::cuda::hopper);
  Box box{{}, corner, tile::cuda::shared_address(shared), 0};
  std::memcpy(&box.tensor, &map, sizeof box.tensor);
  box.bytes = Index{box.tensor.box_rows} * SharedLines::line_bytes;
  shared_pointer(box.address, static_cast<int>(box.bytes));
  if (box.address % 1024 != 0) Block::current().fail("a swizzled box must start at a multiple of 1024 bytes");
  if (corner.at[0] * 2 % chunk_bytes != 0)
    Block::current().fail("a box must start at a multiple of 16 bytes in its row");
  return box;
}

// Describes a copy as a tensor whose rows are one line each. No kernel needs the hardware's parts of lines.
Box flat_box(const void* shared, const void* global, unsigned bytes) {
  units_for("TMA", tile::cuda::hopper);
  constexpr std::uint32_t line = SharedLines::line_bytes;
  const TensorLayout lines{const_cast<void*>(global), {line / 2, bytes / line, 1, 1, 1}, {line}, bytes / line};
  const Box box{lines, {}, tile::cuda::shared_address(shared), bytes, true};
  shared_pointer(box.address, static_cast<int>(bytes));
  if (box.address % line != 0 || bytes % line != 0) Block::current().fail("a bulk copy must be of whole lines");
  return box;
}

template <class Visit>
void for_each_line(const Box& box, Visit visit) {
  for (std::uint32_t at = 0; at < box.bytes; at += SharedLines::line_bytes) visit(box.address + at);
}

void start_load(Block& block, const Box& box, std::uint32_t barrier) {
  Units& units = block.units();
  const auto state = units.barriers.find(barrier);
  if (state == units.barriers.end()) block.fail("a load names a barrier that has not been initialised");
  units.lines.require_fenced(barrier);
  for_each_line(box, [&](std::uint32_t address) { units.lines.start_loading(address); });
  std::memset(shared_pointer(box.address, 0), poison, box.bytes);
  state->second.loads.push_back(box);
  ++block.device().counters.box_loads;
}

void start_store(Box box) {
  Block& block = Block::current();
  for_each_line(box, [&](std::uint32_t address) { block.units().lines.start_reading(address); });
  StoreQueue& queue = block.units().stores[block.thread().number];
  box.group = queue.groups;
  queue.boxes.push_back(box);
  ++block.device().counters.box_stores;
}

void copy_chunk(const char* shared, char* global, Index bytes) { std::memcpy(global, shared, bytes); }

void add_chunk(const char* shared, char* global, Index bytes) {
  for (Index i = 0; i < bytes / 4; ++i)
    reinterpret_cast<float*>(global)[i] += reinterpret_cast<const float*>(shared)[i];
}

// Calls move(shared, global, bytes) for each 16 bytes, with as many of them as lie inside the tensor.
template <class Move>
void for_each_chunk(const Box& box, bool writes, Move move) {
  Block& block = Block::current();
  const TensorLayout& tensor = box.tensor;
  for (std::uint32_t at = 0; at < box.bytes; at += chunk_bytes) {
    const Index column = box.corner.at[0] + at % SharedLines::line_bytes / 2;
    Index bytes =
        column < 0 ? 0 : std::clamp<Index>(2 * (static_cast<Index>(tensor.sizes[0]) - column), 0, chunk_bytes);
    Index offset = 2 * column;
    for (int axis = 1; axis < TensorLayout::rank; ++axis) {
      const Index index = Index{box.corner.at[axis]} + (axis == 1 ? at / SharedLines::line_bytes : 0);
      if (index < 0 || index >= static_cast<Index>(tensor.sizes[axis])) bytes = 0;
      offset += index * static_cast<Index>(tensor.strides[axis - 1]);
    }
    char* global = static_cast<char*>(tensor.data) + (bytes > 0 ? offset : 0);
    if (bytes > 0 &&
        block.memory().admit({global, static_cast<int>(bytes), chunk_bytes, writes, Space::global}, 0) != nullptr)
      block.fail("a tensor map reaches outside its memory");
    move(shared_pointer(box.is_flat ? box.address + at : swizzled(box.address + at), chunk_bytes), global, bytes);
  }
}

}  // namespace

void land_loads(BarrierState& barrier) {
  for (const Box& box : barrier.loads) {
    for_each_chunk(box, false, [](char* shared, const char* global, Index bytes) {
      std::memcpy(std::memset(shared, 0, chunk_bytes), global, bytes);
    });
    for_each_line(box, [](std::uint32_t address) { Block::current().units().lines.finish_loading(address); });
    barrier.bytes -= box.bytes;
  }
  barrier.loads.clear();
}

void land_stores(int pending_groups) {
  Block& block = Block::current();
  if (block.omits(Omission::Kind::wait)) return;
  auto& [boxes, groups] = block.units().stores[block.thread().number];
  for (; !boxes.empty() && boxes.front().group < groups - pending_groups; boxes.pop_front()) {
    for_each_chunk(boxes.front(), true, boxes.front().is_flat ? add_chunk : copy_chunk);
    for_each_line(boxes.front(), [&](std::uint32_t address) { block.units().lines.finish_reading(address); });
  }
}

}  // namespace imbrex::sim::cuda

namespace imbrex::tile::cuda {

using sim::cuda::Block;

// The limits are those of cuTensorMapEncodeTiled.
TensorMap make_tensor_map(const TensorLayout& layout) {
  bool is_valid = reinterpret_cast<std::uintptr_t>(layout.data) % chunk_bytes == 0;
  is_valid &= layout.box_rows >= 1 && layout.box_rows <= 256;
  for (const std::uint64_t size : layout.sizes) is_valid &= size >= 1 && size <= 1ULL << 32;
  for (const std::uint64_t stride : layout.strides)
    is_valid &= stride > 0 && stride % chunk_bytes == 0 && stride < 1ULL << 40;
  if (!is_valid) throw sim::Fault("the driver would refuse this tensor map");
  TensorMap map{};
  static_assert(sizeof layout <= sizeof map);
  std::memcpy(&map, &layout, sizeof layout);
  return map;
}

void load_box(void* shared, const TensorMap& map, Coordinates from, Barrier* barrier) {
  sim::cuda::start_load(Block::current(), sim::cuda::box_of(map, from, shared), shared_address(barrier));
}

void multicast_box(void* shared, const TensorMap& map, Coordinates from, Barrier* barrier, std::uint16_t blocks) {
  const sim::cuda::Box box = sim::cuda::box_of(map, from, shared);
  const std::uint32_t address = shared_address(barrier);
  for (unsigned rank = 0; blocks >> rank != 0; ++rank) {
    if ((blocks >> rank & 1) != 0)
      Block::current().cluster().visit(rank, [&](Block& block) { sim::cuda::start_load(block, box, address); });
  }
  ++Block::current().device().counters.multicasts;
}

void load_bytes(void* shared, const void* global, unsigned bytes, Barrier* barrier) {
  sim::cuda::start_load(Block::current(), sim::cuda::flat_box(shared, global, bytes), shared_address(barrier));
}

// NOLINTNEXTLINE(readability-non-const-parameter): it is written at the wait
void add_floats(float* global, const void* shared, unsigned bytes) {
  sim::cuda::start_store(sim::cuda::flat_box(shared, global, bytes));
}

void store_box(const TensorMap& map, Coordinates to, const void* shared) {
  sim::cuda::start_store(sim::cuda::box_of(map, to, shared));
}

void commit_stores() { ++Block::current().units().stores[Block::current().thread().number].groups; }

}  // namespace imbrex::tile::cuda
