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

testing::AssertionResult matches_rows(const Tensor& tensor, const std::vector<double>& exact) {
  return matches(tensor, [&](const Dims& index) { return exact[index[0] * tensor.sizes[1] + index[1]]; });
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
