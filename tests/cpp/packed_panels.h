// Checks what a micro-kernel's record promises to a driver, by calling its packers and its product directly.
#pragma once

#include <gtest/gtest.h>

#include <cmath>
#include <random>
#include <vector>

#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/stage.h"

namespace imbrex::tile::cpu {

// How an operand lies in memory.
struct Storage {
  Format format = Format::float32;
  bool has_adjacent_lines = false;
  Index spread = 1;  // between the closest elements
};

// One panel of an operand, packed into memory that held NaN. `values` has the steps of each line in turn.
class PackedPanel {
 public:
  PackedPanel(const MicroKernel& kernel, const Packing& packing, const std::vector<float>& values, Index size_k,
              Storage storage = {}, const std::vector<float>& factors = {}) {
    const Index lines = static_cast<Index>(values.size()) / size_k, group = packing.group_lines;
    const Index block_k = kernel.block_k(size_k), blocks = ceil_div(size_k, block_k), each = blocks * group;
    std::vector<float> memory(values.size() * storage.spread), ones(size_k, 1.F);
    const AnyMatrix source = storage.has_adjacent_lines
                                 ? AnyMatrix{memory.data(), lines * storage.spread, storage.spread, storage.format}
                                 : AnyMatrix{memory.data(), storage.spread, size_k * storage.spread, storage.format};
    with_elements(source, [&](auto to) {
      for (Index i = 0; i < lines * size_k; ++i) store_first(to.at(i % size_k, i / size_k), values[i], 1);
    });

    const Index block_bytes = packing.block_bytes(block_k);
    CacheLine dirty{};
    std::fill_n(dirty.words, line_floats, 0x7fc07fc0U);
    data_.assign(each / packing.panel_lines * block_bytes / sizeof(CacheLine), dirty);
    std::vector<float> found(4 * each), scratch(scale_k * (group + 2 * line_floats), std::nanf(""));
    std::vector<std::uint8_t> flags(each);
    PackedMatrix packed{};
    packed.source = {source, lines};
    packed.scaling = {factors.empty() ? ones.data() : factors.data(), ones.data(),
                      kernel.format == NumberFormat::int8 ? 0.25F : 1.F};
    packed.size_k = size_k, packed.block_k = block_k, packed.blocks = blocks;
    packed.panel_lines = packing.panel_lines, packed.block_bytes = block_bytes, packed.stride = group;
    packed.data = reinterpret_cast<char*>(data_.data()), packed.in_float = flags.data();
    packed.squares = found.data(), packed.steps = &found[each];
    packed.signal = &found[2 * each], packed.sums = &found[3 * each];
    sums_.resize(lines), signal_.resize(lines);
    for (Index block = 0; block < blocks; ++block) {
      packing.pack(packed, {{0, lines}, block}, {}, scratch.data());
      for (Index line = 0; line < lines; ++line)
        sums_[line] += packed.sums[block * group + line], signal_[line] += packed.signal[block * group + line];
    }
  }

  const char* data() const { return reinterpret_cast<const char*>(data_.data()); }
  const std::vector<float>& sums() const { return sums_; }
  const std::vector<float>& signal() const { return signal_; }

 private:
  struct alignas(64) CacheLine {
    std::uint32_t words[line_floats];
  };

  std::vector<CacheLine> data_;
  std::vector<float> sums_, signal_;
};

class RecordChecks {
 public:
  explicit RecordChecks(const MicroKernel& kernel)
      : kernel_(kernel), rows_(kernel.a.panel_lines), columns_(kernel.b.panel_lines) {}

  void run() const {
    check_storages(47, columns_ - 1);
    check_storages(scale_k + 33, columns_);
    check_short_panels();
    kernel_.format == NumberFormat::bfloat16 ? check_rounding_to_bfloat16() : check_factors_of_zero();
  }

 private:
  // Every format holds these, and float holds their sums and the sums of their squares.
  static std::vector<float> small_integers(Index count) {
    std::mt19937 generator(count);
    std::vector<float> values(count);
    for (float& value : values) value = static_cast<float>(generator() % 17) - 8;
    return values;
  }

  // Adds the product to `c`.
  void multiply(const char* a, const char* b, Index size_k, Index rows, std::vector<float>& c) const {
    const Matrix<float> tile{c.data(), columns_, 1};
    Prefetcher prefetcher;
    if (kernel_.enter != nullptr) kernel_.enter();
    kernel_.multiply({a, b, 0, 1, size_k, kernel_.block_k(size_k), tile, tile, rows}, prefetcher);
    if (kernel_.leave != nullptr) kernel_.leave();
  }

  std::vector<float> product(const PackedPanel& a, const PackedPanel& b, Index size_k) const {
    std::vector<float> c(rows_ * columns_);
    multiply(a.data(), b.data(), size_k, rows_, c);
    return c;
  }

  void check_storages(Index size_k, Index columns) const {
    const std::vector<float> a = small_integers(rows_ * size_k), b = small_integers(columns * size_k);
    const PackedPanel plain_a(kernel_, kernel_.a, a, size_k), plain_b(kernel_, kernel_.b, b, size_k);
    const std::vector<float> expected = product(plain_a, plain_b, size_k);
    std::vector<float> sums(rows_);
    for (Index i = 0; i < rows_ * size_k; ++i) sums[i / size_k] += a[i];
    EXPECT_EQ(plain_a.sums(), sums);
    for (const Storage storage :
         {Storage{Format::float32, true}, Storage{Format::bfloat16, false}, Storage{Format::bfloat16, true},
          Storage{Format::float16, false}, Storage{Format::float32, false, 2}}) {
      const PackedPanel other_a(kernel_, kernel_.a, a, size_k, storage),
          other_b(kernel_, kernel_.b, b, size_k, storage);
      EXPECT_EQ(product(other_a, other_b, size_k), expected);
      EXPECT_EQ(other_a.sums(), sums);
      EXPECT_EQ(other_b.sums(), plain_b.sums());
      EXPECT_EQ(other_a.signal(), plain_a.signal());
    }
  }

  void check_short_panels() const {
    constexpr Index size_k = scale_k + 2;
    const PackedPanel a(kernel_, kernel_.a, small_integers(rows_ * size_k), size_k);
    const PackedPanel b(kernel_, kernel_.b, small_integers(columns_ * size_k), size_k);
    const std::vector<float> before = small_integers(rows_ * columns_);
    std::vector<float> whole = before;
    multiply(a.data(), b.data(), size_k, rows_, whole);
    for (const Index rows : {Index{1}, Index{2}, Index{3}, rows_ / 2 + 1, rows_ - 1}) {
      std::vector<float> c = before, expected = before;
      std::copy_n(whole.begin(), rows * columns_, expected.begin());
      multiply(a.data(), b.data(), size_k, rows, c);
      EXPECT_EQ(c, expected) << rows << " rows";
    }
  }

  // A factor of zero gives what values of zero give.
  void check_factors_of_zero() const {
    constexpr Index size_k = 100;
    const std::vector<float> a = small_integers(rows_ * size_k);
    std::vector<float> factors(size_k, 1.F), thinned = a;
    for (Index k = 0; k < size_k; k += 3) factors[k] = 0;
    for (Index i = 0; i < rows_ * size_k; ++i) thinned[i] *= factors[i % size_k];
    const PackedPanel b(kernel_, kernel_.b, small_integers(columns_ * size_k), size_k);
    const std::vector<float> expected = product({kernel_, kernel_.a, thinned, size_k}, b, size_k);
    for (const bool has_adjacent_lines : {false, true})
      EXPECT_EQ(product({kernel_, kernel_.a, a, size_k, {Format::float32, has_adjacent_lines}, factors}, b, size_k),
                expected);
  }

  // Each of the first rows of A has one value, and B has ones.
  void check_rounding_to_bfloat16() const {
    constexpr Index size_k = 40, step = 35;
    const float nan_with_all_bits = from_bits(Bits(0x7fffffffU)).raw[0];
    const float given[] = {1 + 0x1p-8F, 1 + 0x3p-8F, -1 - 0x1p-8F - 0x1p-20F, nan_with_all_bits};
    const float rounded[] = {1, 1 + 0x1p-6F, -1 - 0x1p-7F};
    std::vector<float> a(rows_ * size_k);
    for (Index row = 0; row < 4; ++row) a[row * size_k + step] = given[row];
    const PackedPanel b(kernel_, kernel_.b, std::vector<float>(columns_ * size_k, 1.F), size_k);
    for (const bool has_adjacent_lines : {false, true}) {
      const std::vector<float> c =
          product({kernel_, kernel_.a, a, size_k, {Format::float32, has_adjacent_lines}}, b, size_k);
      for (Index row = 0; row < 3; ++row) EXPECT_EQ(c[row * columns_], rounded[row]);
      EXPECT_TRUE(std::isnan(c[3 * columns_]));
    }
  }

  const MicroKernel& kernel_;
  Index rows_, columns_;
};

}  // namespace imbrex::tile::cpu
