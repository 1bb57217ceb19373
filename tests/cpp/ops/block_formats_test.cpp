// Weights in other libraries' formats, alone, in stacks and as tables. Each array has its exact size, for sanitizers.
#include "imbrex/resident_weights.h"
#include "support.h"

namespace imbrex::test {
namespace {

using ops::BlockFormat;

class BlockFormats : public OpsTest {
 protected:
  void SetUp() override {
    if (!target_traits(context()).has_cpu_kernels) GTEST_SKIP();
  }

  Tensor bytes(const Dims& sizes, Index lowest, Index count) {
    auto& memory = bytes_.emplace_back(sizes.product());
    std::generate(memory.begin(), memory.end(), [&] { return lowest + up_to(count) - 1; });
    return Tensor::dense(memory.data(), sizes, uint8);
  }

  // `sizes` are those of the weight, with the inputs counted in blocks.
  ops::FrozenWeight coded(BlockFormat format, const Dims& sizes, Index blocks_for_each_scale = 1) {
    const Tensor scales = format == BlockFormat::mxfp4 ? bytes(sizes, 123, 5)
                                                       : random({ceil_div(sizes.product(), blocks_for_each_scale)});
    return {bytes(sizes + Dims{16}, 0, 256), scales, format};
  }

  Tensor widened(const ops::FrozenWeight& weight) {
    const Dims& sizes = weight.values.sizes;
    const Tensor values = unwritten(sizes.without_last(2) + Dims{32 * sizes[-2]});
    ops::dequantize(context(), weight, values);
    return values;
  }

  Context at_precision(Precision precision, WeightCache* cache = nullptr) {
    Context narrow = context();
    narrow.precision = precision;
    narrow.forces_int8 = true;
    narrow.weight_cache = cache;
    return narrow;
  }

  static testing::AssertionResult is_product(const Tensor& c, const Tensor& a, const Tensor& b, double tolerance) {
    const auto exact = [&](const Dims& index) {
      double sum = 0;
      for (Index k = 0; k < a.sizes[1]; ++k) sum += double{at(a, {index[0], k})} * at(b, {k, index[1]});
      return sum;
    };
    return matches(c, exact, tolerance);
  }

 private:
  std::deque<std::vector<std::uint8_t>> bytes_;
};

TEST_F(BlockFormats, HaveTheirOwnOrderOfCodesAndTheirOwnScales) {
  const Tensor codes = bytes({1, 2, 16}, 0xf3, 1), powers = bytes({1, 2}, 126, 1), scale = unwritten({1});
  at(scale, {0}) = 3;
  const auto last_pair = [&](const ops::FrozenWeight& weight) { return values({widened(weight).narrowed(1, 62, 2)}); };
  EXPECT_EQ(last_pair({codes, powers, BlockFormat::mxfp4}), (std::vector<float>{0.75F, -3}));
  EXPECT_EQ(last_pair({codes, scale, BlockFormat::fp4}), (std::vector<float>{-0.75F, 3}));
  EXPECT_EQ(last_pair({codes, scale, BlockFormat::nf4}), (std::vector<float>{3, 3 * -0.39491749F}));
}

TEST_F(BlockFormats, MultiplyInBothPassesAtEveryPrecision) {
  for (const BlockFormat format : {BlockFormat::mxfp4, BlockFormat::nf4, BlockFormat::fp4}) {
    for (const Index rows : {1, 3, 14, 30, 70}) {
      const Index outputs = 130 + up_to(40), blocks = 2 + up_to(5);
      const ops::FrozenWeight weight = coded(format, {outputs, blocks}, Index{1} << (up_to(7) - 1));
      const Tensor exact = widened(weight), x = random_anyhow({rows, 32 * blocks}), dy = random({rows, outputs});
      for (const auto& [precision, allowed] :
           {std::pair{Precision::highest, 2e-6}, std::pair{Precision::high, 3e-4}, std::pair{Precision::int8, 2e-2}}) {
        const Tensor y = unwritten_anyhow(dy.sizes), dx = unwritten(x.sizes);
        ops::frozen_linear(at_precision(precision), x, weight, {}, y);
        ops::frozen_linear_backward(at_precision(precision), dy, weight, dx);
        EXPECT_TRUE(is_product(y, x, exact.transposed(), allowed)) << rows;
        EXPECT_TRUE(is_product(dx, dy, exact, allowed)) << rows;
      }
    }
  }
}

TEST_F(BlockFormats, AreNotKeptPastAChangeOfOneScale) {
  ResidentWeights cache(0.25, [] { return Index{1} << 30; });
  const ops::FrozenWeight weight = coded(BlockFormat::nf4, {300, 9});
  const Tensor x = random({150, 288});
  const auto product = [&](WeightCache* used) {
    const Tensor y = unwritten({150, 300});
    ops::frozen_linear(at_precision(Precision::int8, used), x, weight, {}, y);
    return values({y});
  };
  for (const Index changed : {0, 2699, 1000}) {
    at(*weight.scales, {changed}) += 1;
    for (int call = 0; call < 3; ++call) EXPECT_EQ(product(&cache), product(nullptr));
  }
  EXPECT_GT(cache.statistics().found, 0);
}

TEST_F(BlockFormats, StandInStacksOfExperts) {
  const ops::FrozenWeight stack = coded(BlockFormat::mxfp4, {3, 21, 2});
  std::int32_t ends[] = {2, 2, 25};
  const Tensor offsets = Tensor::dense(ends, {3}, {DType::Kind::signed_integer, 32}), exact = widened(stack);
  const Tensor x = random_anyhow({27, 64}), y = unwritten_anyhow({27, 21}), dx = unwritten_anyhow(x.sizes);
  ops::quantized_grouped_mm(context(), x, stack, offsets, y);
  ops::quantized_grouped_mm_backward(context(), y, stack, offsets, dx);
  for (const Index group : {0, 2}) {
    const auto own = [&](const Tensor& rows) { return rows.narrowed(0, group, ends[group] - group); };
    EXPECT_TRUE(is_product(own(y), own(x), exact.selected(0, group).transposed(), 2e-6));
    EXPECT_TRUE(is_product(own(dx), own(y), exact.selected(0, group), 2e-6));
  }
  EXPECT_EQ(values({y.narrowed(0, 25, 2), dx.narrowed(0, 25, 2)}), std::vector<float>(Index{2} * (21 + 64)));
  EXPECT_THROW(ops::quantized_grouped_mm(context(), x, coded(BlockFormat::nf4, {3, 21, 2}), offsets, y), ArgumentError);
}

TEST_F(BlockFormats, ServeAsTables) {
  const ops::FrozenWeight table = coded(BlockFormat::mxfp4, {9, 35});
  const Tensor chosen = indices({40}, 9), rows = unwritten_anyhow({40, 1100}), exact = widened(table);
  ops::quantized_embedding(context(), chosen, table, rows);
  const auto expected = [&](const Dims& index) {
    return at(exact, {static_cast<const Index*>(chosen.data)[index[0]], index[1]});
  };
  EXPECT_TRUE(matches(rows, expected, 0));
  EXPECT_THROW(ops::quantized_embedding(context(), chosen, coded(BlockFormat::mxfp4, {2, 35}), rows),
               std::out_of_range);
}

TEST_F(BlockFormats, DecodeNestedScales) {
  const Tensor codes = bytes({9000}, 0, 256), levels = random({256}), factors = random({36}), offset = random({});
  const Tensor scales = unwritten(codes.sizes);
  ops::nested_scales(context(), codes, levels, factors, offset, scales);
  EXPECT_TRUE(matches(scales, [&](const Dims& index) {
    const Index code = static_cast<const std::uint8_t*>(codes.data)[index[0]];
    return double{at(levels, {code})} * at(factors, {index[0] / 256}) + at(offset, {});
  }));
}

}  // namespace
}  // namespace imbrex::test
