#include "imbrex/tile/half.h"
#include "support.h"

namespace imbrex::test {
namespace {

class Precision : public OpsTest {
 protected:
  Context high(Context context) {
    context.precision = imbrex::Precision::high;
    context.counts = &counts;
    return context;
  }

  // It rounds to 8 bits on any processor, with or without instructions for that.
  Context in_int8(Context context) {
    context.precision = imbrex::Precision::int8;
    context.forces_int8 = true;
    context.counts = &counts;
    return context;
  }

  // The same layout, in memory of exactly its size.
  Tensor in_type(DType type, const Tensor& tensor) {
    Index last = 0;
    for (int axis = 0; axis < tensor.rank(); ++axis) last += (tensor.sizes[axis] - 1) * tensor.strides[axis];
    const Tensor half{halves_.emplace_back(last + 1, 0xffff).data(), type, tensor.sizes, tensor.strides};
    ops::copy(context(), tensor, half);
    return half;
  }

  Tensor widened(const Tensor& tensor) {
    const Tensor wide = unwritten(tensor.sizes);
    ops::copy(context(), tensor, wide);
    return wide;
  }

  testing::AssertionResult near(const Tensor& got, const Tensor& expected, double tolerance) {
    return matches(widened(got), [&](const Dims& index) { return at(expected, index); }, tolerance);
  }

  PrecisionCounts counts;

 private:
  std::deque<std::vector<std::uint16_t>> halves_;
};

TEST_F(Precision, HighOnRaggedSizesWithSomeBlocksInFloat) {
  for (int trial = 0; trial < 4; ++trial) {
    const Index m = 180 + up_to(40), n = 400 + up_to(70), k = trial == 0 ? 790 : 64 + up_to(300);
    const Tensor x = trial % 2 == 0 ? random({m, k}) : random({k, m}).transposed(), bias = random({n});
    const Tensor w = trial / 2 == 0 ? random({n, k}) : random({k, n}).transposed();
    for (Index i = 0; i < k; ++i)
      (trial % 2 == 0 ? at(x, {m - 1, i}) : at(w, {n - 1, i})) *= 1e-22F;  // too small for int16
    const Tensor y = unwritten_anyhow({m, n}), expected = unwritten({m, n});
    counts = {};
    ops::linear(high(context()), x, w, bias, y);
    ops::linear(context(), x, w, bias, expected);
    EXPECT_TRUE(near(y, expected, 1.6e-4)) << "trial " << trial;
    if (counts.narrow + counts.guarded == 0 && target_name() != "wide") GTEST_SKIP() << "int16 gains nothing here";
    EXPECT_GT(counts.guarded, 0);
    EXPECT_GT(counts.narrow, 4 * counts.guarded);
  }
}

TEST_F(Precision, HighFillsManyCores) {
  const Tensor x = random({900, 200}), dy = random({900, 210});
  expect_same_bits_on_64_threads([&](const Context& context) {
    const Tensor dw = unwritten({210, 200}), db = unwritten({210});
    ops::linear_backward(high(context), dy, x, {}, {{}, dw, db});
    return values({dw, db});
  });
}

// K is long enough for a large team to sample the operands in pieces, and to pack them in smaller groups.
TEST_F(Precision, Int8FillsManyCores) {
  const Index rows = 200, columns = 210, size_k = 2100;
  for (const bool by_columns : {false, true}) {
    const auto operand = [&](Index lines) {
      return by_columns ? random({size_k, lines}).transposed() : random({lines, size_k});
    };
    const Tensor x = operand(rows), weight = operand(columns), expected = unwritten({rows, columns});
    ops::linear(context(), x, weight, {}, expected);
    expect_same_bits_on_64_threads([&](const Context& context) {
      const Tensor y = unwritten({rows, columns});
      ops::linear(in_int8(context), x, weight, {}, y);
      EXPECT_TRUE(near(y, expected, 0.015));
      return values({y});
    });
  }
}

TEST_F(Precision, Int8ProjectionsHaveTheBitsOfLayersAlone) {
  const Tensor x = random({60, 80});
  std::vector<ops::Projection> layers;
  for (const Index outputs : {50, 70, 20})
    layers.push_back({random({outputs, 80}), random({outputs}), unwritten({60, outputs})});
  ops::projections(in_int8(context()), x, layers);
  for (const ops::Projection& layer : layers) {
    const Tensor alone = unwritten(layer.out.sizes);
    ops::linear(in_int8(context()), x, layer.weight, layer.bias, alone);
    EXPECT_TRUE(values({layer.out}) == values({alone}));
  }
}

TEST_F(Precision, AnInputIsNotKeptIn8BitsIfTheGuardWouldTakeAColumn) {
  const Tensor x = random({256, 128}), weight = random({64, 128});
  const Index bytes = ops::rounded_input_bytes(in_int8(context()), x, weight);
  if (bytes == 0) GTEST_SKIP() << "this target has no int8";
  const Tensor rounded = Tensor::dense(unwritten({ceil_div(bytes, 4)}).data, {bytes}, uint8);
  EXPECT_TRUE(ops::round_input(in_int8(context()), x, weight, rounded));
  for (Index token = 64; token < 256; ++token) at(x, {token, 7}) *= 1000;
  EXPECT_FALSE(ops::round_input(in_int8(context()), x, weight, rounded));
}

using Halves = Precision;

TEST_F(Halves, AdamWDropsTheCompensationOfAParameterThatWasReset) {
  const Dims sizes{37};
  const auto filled = [&](float value) {
    const Tensor tensor = unwritten(sizes);
    for_each(sizes, [&](const Dims& index) { at(tensor, index) = value; });
    return in_type(bfloat16, tensor);
  };
  for (const float value : {1.F, 0.F}) {  // 0x1p-10 can have been left out of one, and not of zero
    const Tensor parameter = filled(value), compensation = filled(0x1p-10F);
    ops::adamw(context(), {0.1, 0.9, 0.999, 1e-8, 0}, parameter, filled(0),
               {filled(0), filled(0), {}, 1, compensation});
    EXPECT_TRUE(values({widened(parameter)}) == values({widened(filled(value))}));
    EXPECT_TRUE(values({widened(compensation)}) == values({widened(filled(value * 0x1p-10F))}));
  }
}

TEST_F(Halves, EachValueSurvivesARoundTrip) {
  std::vector<std::uint16_t> all(1 << 16), back(all.size());
  for (std::size_t bits = 0; bits < all.size(); ++bits) all[bits] = bits;
  for (const DType type : {bfloat16, float16}) {
    const Tensor wide = widened(Tensor::dense(all.data(), {1 << 16}, type));
    ops::copy(context(), wide, Tensor::dense(back.data(), wide.sizes, type));
    for (const std::uint16_t bits : all) {
      const float expected = type == float16 ? float(tile::Float16{bits}) : float(tile::BFloat16{bits});
      const float again = type == float16 ? float(tile::Float16{back[bits]}) : float(tile::BFloat16{back[bits]});
      ASSERT_TRUE(std::isnan(expected) ? std::isnan(again) : at(wide, {bits}) == expected && back[bits] == bits)
          << bits;
    }
  }
}

TEST_F(Halves, LinearBothWaysIsFloatsRoundedOnce) {
  for (int trial = 0; trial < 14; ++trial) {
    const DType type = trial % 2 == 0 ? bfloat16 : float16;
    const Index least = trial == 0 ? 260 : 0;  // large enough for a bfloat16 unit
    const Index m = least + up_to(trial % 3 == 0 ? 8 : 60), n = least + up_to(50),
                k = least + up_to(trial == 5 ? 900 : 70);
    const auto input = [&](const Dims& sizes) {
      return in_type(type, trial == 0 ? random(sizes) : random_anyhow(sizes));
    };
    const auto output = [&](const Dims& sizes) { return in_type(type, unwritten_anyhow(sizes)); };
    const Tensor x = input({m, k}), w = input({n, k}), bias = input({n}), dy = input({m, n});
    const Tensor got[] = {output({m, n}), output({m, k}), output({n, k}), output({n})};
    const Tensor expected[] = {unwritten({m, n}), unwritten({m, k}), unwritten({n, k}), unwritten({n})};
    ops::linear(context(), x, w, bias, got[0]);
    ops::linear_backward(context(), dy, x, w, {got[1], got[2], got[3]});
    ops::linear(context(), widened(x), widened(w), widened(bias), expected[0]);
    ops::linear_backward(context(), widened(dy), widened(x), widened(w), {expected[1], expected[2], expected[3]});
    for (int i = 0; i < 4; ++i)
      EXPECT_TRUE(near(got[i], expected[i], type == float16 ? 0x1p-11 : 0x1p-8)) << trial << ", " << i;
  }
}

TEST_F(Halves, RowsAndTablesAreConvertedAsTheyPass) {
  for (int trial = 0; trial < 10; ++trial) {
    const Index tokens = up_to(40), words = up_to(9), size = up_to(90);
    const Tensor table = in_type(float16, random_anyhow({words, size})), ids = indices({tokens}, words);
    const Tensor rows = in_type(float16, unwritten({tokens, size})),
                 out = in_type(bfloat16, unwritten_anyhow(rows.sizes));
    const Tensor wide_rows = unwritten(rows.sizes), expected = unwritten(rows.sizes);
    ops::embedding(context(), ids, table, rows);
    ops::softmax(context(), rows, 1, out);
    ops::embedding(context(), ids, widened(table), wide_rows);
    ops::softmax(context(), wide_rows, 1, expected);
    EXPECT_TRUE(near(rows, wide_rows, 0));
    EXPECT_TRUE(near(out, expected, 0x1p-8));
  }
}

}  // namespace
}  // namespace imbrex::test
