#include "ops/thin_products.h"

#include <utility>

#include "ops/launch.h"

namespace imbrex::ops {
namespace {

bool is_thin(const Tensor& matrix) { return !matrix.is_half() && has_dense_rows(matrix); }

tile::Matrix<float> rows_of(const Tensor& matrix) { return {static_cast<float*>(matrix.data), matrix.strides[0], 1}; }

// Returns a view of the matrix in float32 with contiguous rows, which may be a copy.
tile::Matrix<const float> thin_matrix(Staging& staging, const Tensor& matrix) {
  return rows_of(is_thin(matrix) ? matrix : staging.dense_copy(matrix));
}

}  // namespace

bool is_read_by_columns(const Tensor& left, const Tensor& right) {
  using Limits = tile::LowRankUpdate;
  const bool is_small = left.sizes[0] <= Limits::most_rows_by_columns && left.sizes[1] <= Limits::most_rank_by_columns;
  return is_small && !right.is_half() && right.strides[0] == 1;
}

tile::LowRankUpdate update_for_cpu(Staging& staging, const Tensor& left, const Tensor& right) {
  return {thin_matrix(staging, left),
          is_read_by_columns(left, right) ? any_matrix(right).as<const float>() : thin_matrix(staging, right),
          left.sizes[1]};
}

template <class Product>
void ThinProducts::Passes<Product>::add(const Tensor& wide, const Product& product) {
  const tile::AnyMatrix matrix = any_matrix(wide);
  const auto reads_it = [&](const tile::WidePass<Product>& pass) {
    return pass.wide.data == matrix.data && pass.wide.format == matrix.format &&
           pass.wide.row_stride == matrix.row_stride && pass.wide.column_stride == matrix.column_stride &&
           pass.rows == wide.sizes[0] && pass.columns == wide.sizes[1];
  };
  if (passes.empty() || !reads_it(passes.back())) passes.push_back({matrix, wide.sizes[0], wide.sizes[1], {}});
  products.push_back(product);
  ++passes.back().products.count;
}

template <class Product>
Items<tile::WidePass<Product>> ThinProducts::Passes<Product>::view() {
  const Product* next = products.data();
  for (tile::WidePass<Product>& pass : passes) pass.products.first = std::exchange(next, next + pass.products.count);
  return {passes.data(), passes.size()};
}

ThinProducts::ThinProducts(const Context& context)
    : context_(context), has_kernels_(target_of(context).traits.has_cpu_kernels), staging_(context) {}

void ThinProducts::multiply_rows(const Tensor& wide, const Tensor& thin, float scale, const Tensor& out) {
  if (has_kernels_) return rows_.add(wide, {thin_matrix(staging_, thin), thin.sizes[0], scale, rows_of(out)});
  gemm(context_, {wide, thin.transposed(), out});
  if (scale != 1) mul(context_, out, staging_.filled({}, scale), out);
}

void ThinProducts::multiply_columns(const Tensor& wide, const Tensor& thin, const Tensor& out) {
  if (!has_kernels_) return gemm(context_, {thin.transposed(), wide, out});
  columns_.add(wide, {thin_matrix(staging_, thin), thin.sizes[1], any_matrix(out)});
}

Tensor ThinProducts::prepared(const Tensor& matrix) {
  if (!has_kernels_ || is_thin(matrix)) return matrix;
  constexpr Index line = 16;  // Rows are an odd number of cache lines apart, so that they spread over a cache's sets.
  const Index rows = matrix.sizes[0], columns = matrix.sizes[1];
  const Tensor thin = staging_.empty({rows, round_up(columns, line) | line}).narrowed(1, 0, columns);
  copies_.push_back({any_matrix(matrix), rows, columns, rows_of(thin)});
  return thin;
}

void ThinProducts::run() {
  if (rows_.passes.empty() && columns_.passes.empty() && copies_.empty()) return;
  target_of(context_).thin_products(context_, {rows_.view(), columns_.view(), {copies_.data(), copies_.size()}});
  rows_ = {}, columns_ = {}, copies_ = {};
}

}  // namespace imbrex::ops
