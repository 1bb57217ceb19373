// `wgmma`. Each warp computes its own 16 rows, at its own wait, so one warp's wait says nothing of another's.
#include <utility>

#include "sim/cuda/asynchronous/instructions.h"
#include "sim/cuda/block.h"

namespace imbrex::sim::cuda {
namespace {

using tile::cuda::hopper;

constexpr int warp_rows = 16;

// Calls visit(register, value).
template <class Visit>
void for_each_sum(HiddenAccumulators& hidden, Visit visit) {
  const int columns = static_cast<int>(hidden.values.size()) / warp_rows;
  for (int lane = 0; lane < warp_width; ++lane) {
    for (int value = 0; value < columns / 2; ++value) {
      const Cell cell = cell_of_group_sums(lane, value);
      visit(hidden.registers[lane][value / 4].at[value % 4], hidden.values[cell.row * columns + cell.column]);
    }
  }
}

const GroupProduct& product_of(const Arguments& lanes, int lane) { return *static_cast<GroupProduct*>(lanes[lane]); }

void hide_sums(const Arguments& lanes) {
  const GroupProduct& first = product_of(lanes, 0);
  HiddenAccumulators& hidden = running_warp().hidden[first.sums];
  if (hidden.products++ > 0) return;
  for (int lane = 0; lane < warp_width; ++lane) hidden.registers[lane] = product_of(lanes, lane).sums;
  hidden.values.resize(std::size_t{warp_rows} * first.columns);
  for_each_sum(hidden, [](float& held, float& value) { value = std::exchange(held, tile::from_bits(unfinished_sum)); });
}

std::vector<float> a_from_registers(const WarpProduct& product) {
  std::vector<float> a(std::size_t{warp_rows} * 16);
  for (int lane = 0; lane < warp_width; ++lane) {
    for (int value = 0; value < 8; ++value) {
      const Cell cell = cell_of_group_a(lane, value);
      a[cell.column * warp_rows + cell.row] =
          decode(product.type, product.a_registers[lane]->at[value / 2] >> (value % 2 * 16) & 0xffffU);
    }
  }
  return a;
}

void start_for_warp(const Arguments& lanes) {
  const Block& block = Block::current();
  units_for("wgmma", hopper, hopper);
  WarpState& warp = running_warp();
  const GroupProduct& first = product_of(lanes, 0);
  if (!warp.is_fenced) block.fail("a wgmma.fence is missing before a product");
  if (block.grid().threads % tile::cuda::group_threads != 0) block.fail("wgmma needs whole warpgroups");
  for (int lane = 1; lane < warp_width; ++lane) {
    const Pair<std::uint64_t> own = product_of(lanes, lane).descriptors;
    if (own.first != first.descriptors.first || own.second != first.descriptors.second)
      block.fail("the lanes of a warp give wgmma different descriptors");
  }
  const SharedOperand b(first.descriptors.second, first.types.second, first.transposes.second, 0, first.columns);
  WarpProduct product{first.sums, {}, {}, {}, b, first.types.first, first.adds, warp.groups};
  if (first.a != nullptr) {
    for (int lane = 0; lane < warp_width; ++lane) product.a_registers.push_back(product_of(lanes, lane).a);
    product.a_from_registers = a_from_registers(product);
  } else {
    const auto first_row = static_cast<int>(block.thread().number / warp_width % tile::cuda::group_warps * warp_rows);
    product.a.emplace(first.descriptors.first, first.types.first, first.transposes.first, first_row, warp_rows);
  }
  hide_sums(lanes);
  warp.products.push_back(std::move(product));
  block.device().counters.wgmma_multiply_adds += Index{warp_rows} * first.columns * 32 / bytes_of(first.types.first);
}

void land_for_warp(const Arguments& lanes) {
  WarpState& warp = running_warp();
  warp.is_fenced = false;
  const int end = warp.groups - *static_cast<int*>(lanes[0]);
  for (; !warp.products.empty() && warp.products.front().group < end; warp.products.pop_front()) {
    const WarpProduct& product = warp.products.front();
    const std::vector<float>& read = product.a_from_registers;
    if (!product.a && std::memcmp(a_from_registers(product).data(), read.data(), read.size() * sizeof(float)) != 0)
      Block::current().fail("the registers of an operand were written before its wait");
    HiddenAccumulators& hidden = warp.hidden[product.sums];
    const int columns = static_cast<int>(hidden.values.size()) / warp_rows;
    accumulate(hidden.values.data(), columns, product.a ? product.a->finish_reading() : read,
               product.b.finish_reading(), columns, product.type, product.adds);
    if (--hidden.products > 0) continue;
    for_each_sum(hidden, [](float& held, float value) {
      if (tile::to_bits(held) != unfinished_sum) Block::current().fail("an accumulator was written before its wait");
      held = value;
    });
  }
}

}  // namespace

void start_product(GroupProduct product) { Block::current().meet_warp(start_for_warp, &product); }

void land_products(int pending_groups) {
  if (!Block::current().omits(Omission::Kind::product_wait)) Block::current().meet_warp(land_for_warp, &pending_groups);
}

}  // namespace imbrex::sim::cuda

namespace imbrex::tile::cuda {

using sim::cuda::Arguments;
using sim::cuda::Block;
using sim::cuda::running_warp;

void fence_products() {
  Block::current().meet_warp([](const Arguments& /*lanes*/) { running_warp().is_fenced = true; }, nullptr);
}

void commit_products() {
  Block::current().meet_warp([](const Arguments& /*lanes*/) { ++running_warp().groups; }, nullptr);
}

}  // namespace imbrex::tile::cuda
