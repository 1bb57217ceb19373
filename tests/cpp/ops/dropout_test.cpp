// A mask depends on the seed and on an element's place in the padded tensor, whichever operator draws it.
#include "support.h"

namespace imbrex::test {
namespace {

class Dropout : public OpsTest {
 protected:
  // Returns the rows at these places, packed together.
  Tensor packed(const Tensor& padded) {
    const Tensor rows = unwritten_anyhow({count(), padded.sizes[1]});
    for_each(rows.sizes, [&](const Dims& index) { at(rows, index) = at(padded, {places_[index[0]], index[1]}); });
    return rows;
  }

  ops::Dropout for_packed_rows(ops::Dropout dropout) {
    dropout.skipped_rows = indices({count()}, 1);
    for (Index row = 0; row < count(); ++row) static_cast<Index*>(dropout.skipped_rows->data)[row] = places_[row] - row;
    return dropout;
  }

  Index count() const { return static_cast<Index>(places_.size()); }

  ops::Norm norm_of(const Tensor& input) {
    const Dims rows{input.sizes[0]};
    return {input, input.sizes.last(1), {}, {}, 1e-5F, true, unwritten(rows), unwritten(rows)};
  }

  static testing::AssertionResult agree(const Tensor& got, const Tensor& expected) {
    return matches(got, [&](const Dims& index) { return at(expected, index); });
  }

  static constexpr Index padded_rows = 20;

 private:
  std::vector<Index> places_{1, 2, 3, 7, 8, 15, 19};
};

TEST_F(Dropout, PackedRowsKeepTheirMasks) {
  for (int trial = 0; trial < 10; ++trial) {
    const Tensor x = random({padded_rows, up_to(100)}), expected = unwritten(x.sizes);
    const Tensor out = unwritten_anyhow({count(), x.sizes[1]});
    const ops::Dropout dropout{0.3, indices({}, 1000)};
    ops::dropout(context(), x, dropout, expected);
    ops::dropout(context(), packed(x), for_packed_rows(dropout), out);
    ASSERT_TRUE(values({out}) == values({packed(expected)}));
  }
}

TEST_F(Dropout, PackedRowsKeepTheirMasksInANormBothWays) {
  const auto both_ways = [&](const Tensor& x, const Tensor& residual, const Tensor& dout, const ops::Dropout& dropout) {
    const Tensor total = unwritten(x.sizes), ddropped = unwritten(x.sizes);
    ops::Norm norm = norm_of(x);
    ops::add_norm(context(), norm, dropout, residual, total, unwritten(x.sizes));
    norm.input = total;
    ops::norm_backward(context(), norm, dropout, dout, {}, {unwritten(x.sizes), ddropped, {}, {}});
    return std::pair(total, ddropped);
  };
  for (int trial = 0; trial < 10; ++trial) {
    const Tensor x = random({padded_rows, 8 + up_to(100)}), residual = random(x.sizes), dout = random(x.sizes);
    const ops::Dropout dropout{0.3, indices({}, 1000)};
    const auto expected = both_ways(x, residual, dout, dropout);
    const auto got = both_ways(packed(x), packed(residual), packed(dout), for_packed_rows(dropout));
    ASSERT_TRUE(agree(got.first, packed(expected.first)));
    ASSERT_TRUE(agree(got.second, packed(expected.second)));
  }
}

TEST_F(Dropout, SkippedRowsNeedOneNumberForEachRow) {
  const Tensor x = random({padded_rows, 8});
  const ops::Dropout dropout = for_packed_rows({0.3, indices({}, 1000)});
  EXPECT_THROW(ops::dropout(context(), x, dropout, unwritten(x.sizes)), std::exception);
  EXPECT_THROW(ops::add_norm(context(), norm_of(x), dropout, x, unwritten(x.sizes), unwritten(x.sizes)),
               std::exception);
  EXPECT_THROW(ops::attention(context(), {x, x, x, {}, 1, false, false, dropout}, unwritten(x.sizes),
                              unwritten({2, padded_rows})),
               std::exception);
}

// The values are the identity, so the result is the weights themselves.
TEST_F(Dropout, AttentionDrawsTheMaskOfTheTensorOfItsWeights) {
  const Index queries = 37, keys = 45;
  const Tensor identity = unwritten({2, 3, keys, keys}), statistics = unwritten({2, 3, 2, queries});
  for_each(identity.sizes, [&](const Dims& index) { at(identity, index) = index[2] == index[3] ? 1 : 0; });
  const Tensor weights = unwritten({2, 3, queries, keys}), got = unwritten(weights.sizes),
               expected = unwritten(weights.sizes);
  ops::Attention problem{random({2, 3, queries, 8}), random({2, 3, keys, 8}), identity, {}, 0.3F};
  ops::attention(context(), problem, weights, statistics);
  problem.dropout = {0.3, indices({}, 1000)};
  ops::attention(context(), problem, got, statistics);
  ops::dropout(context(), weights, problem.dropout, expected);
  EXPECT_TRUE(agree(got, expected));
}

}  // namespace
}  // namespace imbrex::test
