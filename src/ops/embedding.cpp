#include <algorithm>
#include <utility>

#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

void check_lookup(const Check& check, const Tensor& indices, const char* table_name, const Tensor& table,
                  const char* rows_name, const Tensor& rows) {
  check.least_rank(table_name, table, 2);
  check.shape(table_name, table, table.sizes.last(2));
  check.indices("input", indices, table.sizes[0]);
  check.shape(rows_name, rows, indices.sizes + table.sizes.last(1));
}

}  // namespace

void embedding(const Context& context, const Tensor& indices, const Tensor& weight, const Tensor& out) {
  check_lookup(Check("embedding"), indices, "weight", weight, "out", out);
  rows(context, kernels::GatherRows<float>{}, out.sizes, {out, indices, weight});
}

void embedding_backward(const Context& context, const Tensor& dout, const Tensor& indices, Index padding_index,
                        const Tensor& dweight) {
  check_lookup(Check("embedding backward"), indices, "dweight", dweight, "dout", dout);
  Staging staging(context);
  const Index words = dweight.sizes[0], tokens = indices.elements();
  auto* first = staging.take<Index>(words);
  auto* next = staging.take<Index>(tokens);
  std::fill_n(first, words, -1);
  Index token = 0;
  for_each_index(indices, [&](Index word) {
    if (word != padding_index) next[token] = std::exchange(first[word], token);
    ++token;
  });
  rows(context, kernels::SumLinkedRows<float>{}, dweight.sizes,
       {dweight, Tensor::dense(first, {words}, int64), Tensor::dense(next, {tokens, 1}, int64),
        staging.as_matrix(dout)});
}

}  // namespace imbrex::ops
