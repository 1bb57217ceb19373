// Tensor maps, and the copies of their boxes.
#include "sim/cuda/asynchronous/instructions.h"
#include "sim/cuda/block.h"

namespace imbrex::sim::cuda {
namespace {

using tile::cuda::chunk_bytes;
using tile::cuda::TensorLayout;

Box box_of(const tile::cuda::TensorMap& map, tile::cuda::Coordinates corner, const void* shared) {
  units_for("TMA", tile::cuda::hopper);
  Box box{{}, corner, tile::cuda::shared_address(shared)};
  std::memcpy(&box.tensor, &map, sizeof box.tensor);
  shared_pointer(box.address, static_cast<int>(box.bytes()));
  if (box.address % 1024 != 0) Block::current().fail("a swizzled box must start at a multiple of 1024 bytes");
  if (corner.at[0] * 2 % chunk_bytes != 0)
    Block::current().fail("a box must start at a multiple of 16 bytes in its row");
  return box;
}

template <class Visit>
void for_each_line(const Box& box, Visit visit) {
  for (std::uint32_t row = 0; row < box.tensor.box_rows; ++row) visit(box.address + row * SharedLines::line_bytes);
}

// Calls move(shared, global, bytes) for each 16 bytes, with as many of them as lie inside the tensor.
template <class Move>
void for_each_chunk(const Box& box, bool writes, Move move) {
  Block& block = Block::current();
  const TensorLayout& tensor = box.tensor;
  for (std::uint32_t at = 0; at < box.bytes(); at += chunk_bytes) {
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
    move(shared_pointer(swizzled(box.address + at), chunk_bytes), global, bytes);
  }
}

}  // namespace

void land_loads(BarrierState& barrier) {
  for (const Box& box : barrier.loads) {
    for_each_chunk(box, false, [](char* shared, const char* global, Index bytes) {
      std::memcpy(std::memset(shared, 0, chunk_bytes), global, bytes);
    });
    for_each_line(box, [](std::uint32_t address) { Block::current().units().lines.finish_loading(address); });
    barrier.bytes -= box.bytes();
  }
  barrier.loads.clear();
}

void land_stores(int pending_groups) {
  Block& block = Block::current();
  if (block.omits(Omission::Kind::wait)) return;
  auto& [boxes, groups] = block.units().stores[block.thread().number];
  for (; !boxes.empty() && boxes.front().group < groups - pending_groups; boxes.pop_front()) {
    for_each_chunk(boxes.front(), true,
                   [](const char* shared, char* global, Index bytes) { std::memcpy(global, shared, bytes); });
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
  Block& block = Block::current();
  sim::cuda::Units& units = block.units();
  const sim::cuda::Box box = sim::cuda::box_of(map, from, shared);
  const auto state = units.barriers.find(shared_address(barrier));
  if (state == units.barriers.end()) block.fail("a load names a barrier that has not been initialised");
  units.lines.require_fenced(state->first);
  sim::cuda::for_each_line(box, [&](std::uint32_t address) { units.lines.start_loading(address); });
  std::memset(shared, sim::poison, box.bytes());
  state->second.loads.push_back(box);
  ++block.device().counters.box_loads;
}

void store_box(const TensorMap& map, Coordinates to, const void* shared) {
  Block& block = Block::current();
  sim::cuda::Box box = sim::cuda::box_of(map, to, shared);
  sim::cuda::for_each_line(box, [&](std::uint32_t address) { block.units().lines.start_reading(address); });
  sim::cuda::StoreQueue& queue = block.units().stores[block.thread().number];
  box.group = queue.groups;
  queue.boxes.push_back(box);
  ++block.device().counters.box_stores;
}

void commit_stores() { ++Block::current().units().stores[Block::current().thread().number].groups; }

}  // namespace imbrex::tile::cuda
