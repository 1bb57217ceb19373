// Collects the thin products of low-rank adapters, so that a CPU computes them in one parallel region.
#pragma once

#include <vector>

#include "imbrex/tile/cpu/low_rank_work.h"
#include "ops/layout.h"

namespace imbrex::ops {

// All tensors are matrices. A result is there only after `run`, so no job may read that of another in the same run.
// Jobs that follow each other with the same wide matrix read it once. Other targets than a CPU's own use `gemm`.
class ThinProducts {
 public:
  explicit ThinProducts(const Context& context);

  // Computes out = scale * wide thin^T. The result must be float32, with contiguous rows.
  void multiply_rows(const Tensor& wide, const Tensor& thin, float scale, const Tensor& out);

  // Computes out = thin^T wide.
  void multiply_columns(const Tensor& wide, const Tensor& thin, const Tensor& out);

  // Returns the matrix in the form that products read in place. It lasts as long as this object.
  Tensor prepared(const Tensor& matrix);

  void run();

 private:
  // The products lie in the order of their passes.
  template <class Product>
  struct Passes {
    std::vector<tile::WidePass<Product>> passes;
    std::vector<Product> products;

    void add(const Tensor& wide, const Product& product);
    Items<tile::WidePass<Product>> view();
  };

  const Context& context_;
  bool has_kernels_;
  Staging staging_;
  Passes<tile::RowProduct> rows_;
  Passes<tile::ColumnProduct> columns_;
  std::vector<tile::ThinCopy> copies_;
};

// Says whether a CPU's own target reads the right factor of an update by its columns, so that it needs no copy.
bool is_read_by_columns(const Tensor& left, const Tensor& right);

// Returns the update as a CPU's own target takes it. The factors may be copies.
tile::LowRankUpdate update_for_cpu(Staging& staging, const Tensor& left, const Tensor& right);

}  // namespace imbrex::ops
