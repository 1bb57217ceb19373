#include <array>
#include <string>

#include "imbrex/tile/half.h"
#include "support.h"

namespace imbrex::test {
namespace {

using Attention = OpsTest;

// One head in double precision, straight from the definition.
struct Reference {
  std::vector<double> out, dquery, dkey, dvalue;

  Reference(const ops::Attention& problem, const Tensor& dout)
      : out(dout.elements()),
        dquery(problem.query.elements()),
        dkey(problem.key.elements()),
        dvalue(problem.value.elements()) {
    for (Index query = 0; query < problem.query.sizes[0]; ++query) add_query(problem, dout, query);
  }

  static double dot(const Tensor& a, Index a_row, const Tensor& b, Index b_row) {
    double total = 0;
    for (Index i = 0; i < a.sizes[1]; ++i) total += static_cast<double>(at(a, {a_row, i})) * at(b, {b_row, i});
    return total;
  }

  static void add_row(std::vector<double>& to, Index to_row, double factor, const Tensor& from, Index from_row) {
    for (Index i = 0; i < from.sizes[1]; ++i) to[to_row * from.sizes[1] + i] += factor * at(from, {from_row, i});
  }

  void add_query(const ops::Attention& p, const Tensor& dout, Index query) {
    const Index keys = p.causal ? std::min(query + 1, p.key.sizes[0]) : p.key.sizes[0];
    std::vector<double> weights(keys);
    double total = 0, mean = 0;
    for (Index key = 0; key < keys; ++key) {
      weights[key] = std::exp(p.scale * dot(p.query, query, p.key, key) + (p.mask ? at(*p.mask, {query, key}) : 0));
      total += weights[key];
      mean += weights[key] * dot(dout, query, p.value, key);
    }
    for (Index key = 0; key < keys; ++key) {
      const double weight = weights[key] / total,
                   dscore = p.scale * weight * (dot(dout, query, p.value, key) - mean / total);
      add_row(out, query, weight, p.value, key);
      add_row(dvalue, key, weight, dout, query);
      add_row(dquery, query, dscore, p.key, key);
      add_row(dkey, key, dscore, p.query, query);
    }
  }
};

testing::AssertionResult matches_rows(const Tensor& tensor, const std::vector<double>& exact, double tolerance = 2e-6) {
  return matches(tensor, [&](const Dims& index) { return exact[index[0] * tensor.sizes[1] + index[1]]; }, tolerance);
}

TEST_F(Attention, BothWaysOverAnyStrides) {
  for (int trial = 0; trial < 24; ++trial) {
    const Index queries = up_to(150), keys = up_to(trial % 4 == 0 ? 600 : 50), size = up_to(20), value_size = up_to(20);
    ops::Attention problem{random_anyhow({queries, size}),
                           random_anyhow({keys, size}),
                           random_anyhow({keys, value_size}),
                           {},
                           0.4F,
                           trial % 3 == 0};
    if (trial % 2 == 0) problem.mask = random_anyhow({trial % 8 == 0 ? 1 : queries, keys});
    const Tensor out = unwritten_anyhow({queries, value_size}), statistics = unwritten({2, queries}),
                 dout = random_anyhow(out.sizes);
    const ops::AttentionGradients gradients{unwritten_anyhow(problem.query.sizes),
                                            unwritten_anyhow(problem.key.sizes),
                                            unwritten_anyhow(problem.value.sizes),
                                            {}};
    ops::attention(context(), problem, out, statistics);
    ops::attention_backward(context(), problem, out, statistics, dout, gradients);

    const Reference exact(problem, dout);
    SCOPED_TRACE(trial);
    ASSERT_TRUE(matches_rows(out, exact.out));
    ASSERT_TRUE(matches_rows(gradients.query, exact.dquery));
    ASSERT_TRUE(matches_rows(gradients.key, exact.dkey));
    ASSERT_TRUE(matches_rows(gradients.value, exact.dvalue));
  }
}

TEST_F(Attention, OfAFewQueriesInGroupsOfHeads) {
  for (int trial = 0; trial < 40; ++trial) {
    const Index group = up_to(7), queries = trial % 2 == 0 ? 1 : up_to(8), keys = up_to(trial % 3 == 0 ? 9 : 400);
    const Index size = trial % 4 < 2 ? 16 * up_to(5) : up_to(40),
                value_size = trial % 4 < 2 ? 16 * up_to(5) : up_to(40);
    ops::Attention problem{random_anyhow({2 * group, queries, size}),
                           random_anyhow({2, keys, size}),
                           random_anyhow({2, keys, value_size}),
                           {},
                           0.2F,
                           /*causal=*/false,
                           /*grouped=*/true};
    const Tensor mask = random_anyhow({2 * group, queries, keys});
    for_each(mask.sizes, [&](const Dims& index) {
      if (index[2] < keys / 3) at(mask, index) = -std::numeric_limits<float>::infinity();
    });
    if (trial % 5 < 3) problem.mask = mask;
    const Tensor out = unwritten_anyhow({2 * group, queries, value_size});
    ops::attention(context(), problem, out, unwritten({2 * group, 2, queries}));
    for (Index head = 0; head < 2 * group; ++head) {
      const ops::Attention own{problem.query.selected(0, head), problem.key.selected(0, head / group),
                               problem.value.selected(0, head / group),
                               problem.mask ? mask.selected(0, head) : ops::Optional(), problem.scale};
      ASSERT_TRUE(matches_rows(out.selected(0, head), Reference(own, out.selected(0, head)).out)) << trial;
    }
  }
}

TEST_F(Attention, OneQueryOnALongCacheFillsManyCores) {
  const Dims sizes{3, 3000, 16};
  const ops::Attention problem{random({9, 1, 16}), random(sizes),   random(sizes), {}, 0.25F,
                               /*causal=*/false,   /*grouped=*/true};
  expect_same_bits_on_64_threads([&](const Context& context) {
    const Tensor out = unwritten({9, 1, 16}), statistics = unwritten({9, 2, 1});
    ops::attention(context, problem, out, statistics);
    return values({out, statistics});
  });
}

// A copy in bfloat16 of a dense matrix of floats. Making it rounds those too.
class Halves {
 public:
  explicit Halves(const Tensor& floats) : floats_(floats), bits_(floats.elements()) {
    const auto* data = static_cast<const float*>(floats.data);
    std::transform(data, data + floats.elements(), bits_.begin(), tile::BFloat16::narrow<float>);
    widened();
  }

  Tensor tensor() { return Tensor::dense(bits_.data(), floats_.sizes, bfloat16); }

  const Tensor& widened() const {
    std::transform(bits_.begin(), bits_.end(), static_cast<float*>(floats_.data), tile::BFloat16::widen<std::uint32_t>);
    return floats_;
  }

 private:
  Tensor floats_;
  std::vector<std::uint16_t> bits_;
};

// The target `wide` emulates both units, so there the results must show that they ran.
class NarrowAttention : public OpsTest {
 protected:
  ops::Attention random_problem(int trial) {
    const Index queries = 63 + up_to(90), keys = 63 + up_to(trial % 2 == 0 ? 300 : 40);
    const Index size = trial % 3 == 0 ? 32 : 31 + up_to(40), value_size = trial % 3 == 0 ? 64 : 31 + up_to(40);
    ops::Attention problem{
        random({queries, size}), random({keys, size}), random({keys, value_size}), {}, 0.2F, trial % 4 < 2};
    if (trial < 3) return problem;
    problem.mask = random({queries, keys});
    for_each(problem.mask->sizes, [&](const Dims& index) {
      if (index[1] < index[0] / 3) at(*problem.mask, index) = -std::numeric_limits<float>::infinity();
    });
    return problem;
  }

  void run(Precision precision, int threads, const ops::Attention& problem, const Tensor& dout, const Tensor& out,
           const ops::AttentionGradients& gradients) {
    Context context = on_threads(threads);
    context.precision = precision;
    const Tensor statistics = unwritten({2, out.sizes[0]});
    ops::attention(context, problem, out, statistics);
    ops::attention_backward(context, problem, out, statistics, dout, gradients);
  }

  // `results(precision, threads)` returns the output and the three gradients, as floats.
  template <class Results>
  static void expect_near(const Reference& exact, Precision precision, double tolerance, Results results) {
    const auto values_of = [](const std::array<Tensor, 4>& all) { return values({all[0], all[1], all[2], all[3]}); };
    const std::array<Tensor, 4> narrow = results(precision, 1);
    EXPECT_TRUE(matches_rows(narrow[0], exact.out, tolerance));
    EXPECT_TRUE(matches_rows(narrow[1], exact.dquery, tolerance));
    EXPECT_TRUE(matches_rows(narrow[2], exact.dkey, tolerance));
    EXPECT_TRUE(matches_rows(narrow[3], exact.dvalue, tolerance));
    EXPECT_TRUE(values_of(results(precision, 7)) == values_of(narrow));
    if (target_name() == std::string("wide")) {
      EXPECT_FALSE(values_of(results(Precision::highest, 1)) == values_of(narrow));
    }
  }
};

TEST_F(NarrowAttention, InPairsOfInt16) {
  for (int trial = 0; trial < 6; ++trial) {
    SCOPED_TRACE(trial);
    const ops::Attention problem = random_problem(trial);
    const Tensor dout = random_anyhow({problem.query.sizes[0], problem.value.sizes[1]});
    expect_near(Reference(problem, dout), Precision::int8, 2e-3, [&](Precision precision, int threads) {
      const std::array all{unwritten(dout.sizes), unwritten_anyhow(problem.query.sizes), unwritten(problem.key.sizes),
                           unwritten_anyhow(problem.value.sizes)};
      run(precision, threads, problem, dout, all[0], {all[1], all[2], all[3], {}});
      return all;
    });
  }
}

TEST_F(NarrowAttention, InPairsOfBFloat16) {
  if (!target_traits(context()).takes_16_bit_floats) GTEST_SKIP();
  for (int trial = 0; trial < 6; ++trial) {
    SCOPED_TRACE(trial);
    const ops::Attention wide = random_problem(trial);
    const Tensor wide_dout = random({wide.query.sizes[0], wide.value.sizes[1]});
    Halves query(wide.query), key(wide.key), value(wide.value), dout(wide_dout);
    const ops::Attention problem{query.tensor(), key.tensor(), value.tensor(), wide.mask, wide.scale, wide.causal};
    expect_near(Reference(wide, wide_dout), Precision::high, 3e-3, [&](Precision precision, int threads) {
      Halves out(unwritten(wide_dout.sizes)), dquery(unwritten(wide.query.sizes)), dkey(unwritten(wide.key.sizes)),
          dvalue(unwritten(wide.value.sizes));
      run(precision, threads, problem, dout.tensor(), out.tensor(),
          {dquery.tensor(), dkey.tensor(), dvalue.tensor(), {}});
      return std::array{out.widened(), dquery.widened(), dkey.widened(), dvalue.widened()};
    });
  }
}

TEST_F(Attention, OneHeadFillsManyCores) {
  const Dims sizes{1030, 16};
  const ops::Attention problem{random(sizes), random(sizes), random(sizes), {},
                               0.25F,         true,          false,         {0.1, indices({}, 1000)}};
  const Tensor dout = random(sizes), out = unwritten(sizes), statistics = unwritten({2, sizes[0]});
  expect_same_bits_on_64_threads([&](const Context& context) {
    ops::attention(context, problem, randomised(out), randomised(statistics));
    return values({out, statistics});
  });
  expect_same_bits_on_64_threads([&](const Context& context) {
    const ops::AttentionGradients gradients{unwritten(sizes), unwritten(sizes), unwritten(sizes), {}};
    ops::attention_backward(context, problem, out, statistics, dout, gradients);
    return values({gradients.query, gradients.key, gradients.value});
  });
}

}  // namespace
}  // namespace imbrex::test
