// The tile language's primitives, on one instruction set.
#include <gtest/gtest.h>

#include <numeric>
#include <vector>

#include "imbrex/tile/cpu/rows/row_walk.h"
#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/random.h"

namespace imbrex::tile::cpu {
namespace {

float first(Floats x) { return x.raw[0]; }

template <class Function, class Exact>
double worst_error(float low, float high, Function function, Exact exact) {
  constexpr int points = 200000;
  double worst = 0;
  for (int point = 0; point <= points; ++point) {
    const float x = low + (high - low) * static_cast<float>(point) / points;
    worst = std::max(worst, std::abs(first(function(Floats(x))) / exact(static_cast<double>(x)) - 1));
  }
  return worst;
}

TEST(Math, ExpIsAccurateOverItsWholeRange) {
  EXPECT_LT(worst_error(-86.5F, 88.7F, [](Floats x) { return exp(x); }, [](double x) { return std::exp(x); }), 2.5e-7);
}

TEST(Math, ExpOfExtremes) {
  EXPECT_EQ(first(exp(Floats(0.F))), 1.F);
  EXPECT_EQ(first(exp(Floats(-infinity))), 0.F);
  EXPECT_EQ(first(exp(Floats(-3e38F))), 0.F);
  EXPECT_EQ(first(exp(Floats(89.F))), infinity);
  EXPECT_EQ(first(exp(Floats(infinity))), infinity);
  EXPECT_TRUE(std::isnan(first(exp(Floats(std::nanf(""))))));
}

TEST(Math, TheNormalDistributionKeepsItsLowerTail) {
  const auto distribution = [](Floats x) { return standard_normal(x).first; };
  const auto exact = [](double x) { return std::erfc(-x / std::sqrt(2.)) / 2; };
  EXPECT_LT(worst_error(-2.F, 10.F, distribution, exact), 8e-7);
  EXPECT_LT(worst_error(-12.F, -2.F, distribution, exact), 5e-6);  // the rounding of x * x
}

TEST(Math, TheLogisticsSlopeKeepsBothTails) {
  const auto exact = [](double x) { return 0.25 / std::pow(std::cosh(x / 2), 2); };
  EXPECT_LT(worst_error(-80.F, 80.F, [](Floats x) { return logistic(x).second; }, exact), 6e-7);
}

TEST(Random, VectorsDrawWhatScalarsDo) {
  const Random random(7, 3);
  const Bits bits = random.bits(Bits::lane_numbers() + 100U);
  for (std::uint32_t lane = 0; lane < width; ++lane) EXPECT_EQ(bits.raw[lane], random.bits(100U + lane));
}

TEST(Random, PairsOfDrawsAreUniform) {
  constexpr std::uint32_t draws = 1 << 18, cells = 256;
  const Random random(1), other(1, 1);
  for (const std::uint32_t lag : {0U, 1U, 2U, 16U, 768U, 1024U, 65536U}) {
    std::vector<double> counts(cells);
    for (std::uint32_t i = 0; i < draws; ++i)
      ++counts[random.bits(i) >> 28 << 4 | (lag == 0 ? other : random).bits(i + lag) >> 28];
    double chi_square = 0;
    for (const double count : counts) chi_square += std::pow(count - 1024, 2) / 1024;
    EXPECT_NEAR(chi_square, cells - 1, 100) << "lag " << lag;  // 4.4 standard deviations
  }
}

TEST(Stage, TransposesAndPadsEverySize) {
  for (Index rows = 1; rows <= 2 * width + 1; ++rows) {
    for (Index columns = 1; columns <= 2 * width + 1; ++columns) {
      const Index stride = round_up(columns, width);
      std::vector<float> source(rows * columns), tile(rows * stride, -1), back(rows * columns);
      std::iota(source.begin(), source.end(), 1.F);
      stage<float>({source.data(), 1, rows}, rows, columns, tile.data(), stride);
      for (Index i = 0; i < rows * stride; ++i)
        ASSERT_EQ(tile[i], i % stride < columns ? source[i % stride * rows + i / stride] : 0);
      unstage(tile.data(), stride, rows, columns, {back.data(), 1, rows});
      ASSERT_EQ(back, source);
    }
  }
}

TEST(Row, ReductionsSeeNothingPastTheEnd) {
  for (Index length = 1; length < 300; ++length) {
    std::vector<float> values(length, -2);
    const auto row = make_row(RowWalk{length}, values.data());
    ASSERT_EQ(row_max(row), -2);
    ASSERT_EQ(row_sum(row + 3.F), length);
  }
}

TEST(Row, OneStoreSeesOnlyOldValues) {
  std::vector<float> ones(37, 1), twos(37, 2);
  const auto a = make_row(RowWalk{37}, ones.data()), b = make_row(RowWalk{37}, twos.data());
  store(a = b, b += a);
  EXPECT_EQ(ones, std::vector<float>(37, 2));
  EXPECT_EQ(twos, std::vector<float>(37, 3));
}

TEST(Row, ALongSumLosesLittle) {
  std::vector<float> values(1 << 18, 0.1F);
  EXPECT_NEAR(row_mean(make_row(RowWalk{1 << 18}, values.data())), 0.1F, 5e-7);
}

}  // namespace
}  // namespace imbrex::tile::cpu
