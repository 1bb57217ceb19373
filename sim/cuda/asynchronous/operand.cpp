#include "sim/cuda/asynchronous/operand.h"

#include "sim/cuda/block.h"

namespace imbrex::sim::cuda {
namespace {

constexpr int k_bytes = 32;

}  // namespace

template <class Visit>
void SharedOperand::for_each_line(Visit visit) const {
  const int size = bytes_of(type_);
  for (int lane = first_lane_; lane < first_lane_ + lanes_; lane += is_transposed_ ? 8 : 1) {
    for (int k = 0; k < (is_transposed_ ? k_bytes / size : 1); ++k)
      visit(place_.address(lane, k, size, is_transposed_));
  }
}

SharedOperand::SharedOperand(std::uint64_t descriptor, Number type, bool is_transposed, int first_lane, int lanes)
    : place_(descriptor, Block::current().device().architecture == tile::cuda::blackwell),
      type_(type),
      is_transposed_(is_transposed),
      first_lane_(first_lane),
      lanes_(lanes) {
  Block& block = Block::current();
  if (!place_.is_known) block.fail("a descriptor has other bits than those of this chip's 128-byte swizzle");
  if (place_.start / SharedLines::line_bytes % 8 != 0) block.fail("a descriptor starts inside a swizzle's eight rows");
  for_each_line([&](std::uint32_t address) { block.units().lines.start_reading(address); });
}

std::vector<float> SharedOperand::finish_reading() const {
  Block& block = Block::current();
  const char* shared = block.memory().shared();
  const int size = bytes_of(type_);
  std::vector<float> values;
  values.reserve(std::size_t{k_bytes} * lanes_);
  for (int k = 0; k < k_bytes / size; ++k) {
    for (int lane = first_lane_; lane < first_lane_ + lanes_; ++lane) {
      const char* element = shared + (place_.address(lane, k, size, is_transposed_) - first_shared_address);
      const std::uint32_t low = static_cast<std::uint8_t>(element[0]),
                          high = static_cast<std::uint8_t>(element[size - 1]);
      values.push_back(decode(type_, size == 1 ? low : low | high << 8));
    }
  }
  for_each_line([&](std::uint32_t address) { block.units().lines.finish_reading(address); });
  return values;
}

void accumulate(float* sums, int stride, const std::vector<float>& a, const std::vector<float>& b, int columns,
                Number type, bool adds) {
  const Index size_k = k_bytes / bytes_of(type), rows = static_cast<Index>(a.size()) / size_k;
  const int fraction_bits = bytes_of(type) == 1 ? 13 : 23;  // as DeepSeek's report on V3 found for FP8
  for (Index row = 0; row < rows; ++row, sums += stride) {
    double exact[256] = {};
    for (Index k = 0; k < size_k; ++k) {
      for (int column = 0; column < columns; ++column)
        exact[column] += double{a[k * rows + row]} * b[k * columns + column];
    }
    for (int column = 0; column < columns; ++column)
      sums[column] = towards_zero(exact[column] + (adds ? sums[column] : 0), fraction_bits);
  }
}

}  // namespace imbrex::sim::cuda
