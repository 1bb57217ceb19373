#include "ops/indices.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

void check_lookup(const Check& check, const Tensor& indices, const char* table_name, const Tensor& table,
                  const char* rows_name, const Tensor& rows) {
  check.least_rank(table_name, table, 2);
  check.shape(table_name, table, table.sizes.last(2));
  check.shape(rows_name, rows, indices.sizes + table.sizes.last(1));
}

}  // namespace

void embedding(const Context& context, const Tensor& indices, const Tensor& weight, const Tensor& out) {
  const Check check("embedding");
  check_lookup(check, indices, "weight", weight, "out", out);
  check_indices(context, check, "input", indices, weight.sizes[0]);
  rows(context, kernels::GatherRows<float>{}, out.sizes, {out, indices, weight});
}

void embedding_backward(const Context& context, const Tensor& dout, const Tensor& indices, Index padding_index,
                        const Tensor& dweight) {
  const Check check("embedding backward");
  check_lookup(check, indices, "dweight", dweight, "dout", dout);
  Staging staging(context);
  const Index words = dweight.sizes[0], tokens = indices.elements();
  auto* flat = staging.take<Index>(tokens);
  check_indices(context, check, "input", indices, words, {}, flat);
  const tile::LinkWork lists{
      flat, tokens, words, padding_index, staging.take<Index>(words), staging.take<Index>(tokens)};
  link_rows(context, lists);
  // A device keeps the running sum in the output itself.
  rows(
      context, kernels::SumLinkedRows<float>{}, dweight.sizes,
      {has_device_memory(context) ? staging.out_in_float(dweight) : dweight, Tensor::dense(lists.first, {words}, int64),
       Tensor::dense(lists.next, {tokens, 1}, int64), staging.as_matrix(dout)});
  staging.finish();
}

}  // namespace imbrex::ops
