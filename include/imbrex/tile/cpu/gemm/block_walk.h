// The loops that take a micro-kernel through a PanelProduct, one tile and one block of K at a time.
#pragma once

#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"

namespace imbrex::tile::cpu {

// c = a b + bias or C, for one tile and one block of K.
struct BlockProduct {
  const float *a, *b;  // These are the factors' blocks, as words of four bytes.
  Index size_k;        // It does not count the padding.
  Index rows;          // So many rows of C may be read and written.
  Matrix<float> c;
  Matrix<const float> bias_or_c;
};

template <Index Columns>
Matrix<const float> zero_rows() {
  alignas(64) static constexpr float zeros[Columns] = {};
  return {zeros, 0, 1};
}

// Returns what a tile's sums are added to: the bias, C, or zeros.
template <Index Columns>
Matrix<const float> addend_of(const PanelProduct& product, Index tile) {
  return product.bias_or_c.data == nullptr ? zero_rows<Columns>() : product.bias_or_c.from(0, tile * Columns);
}

// A tile's totals stay here from block to block, since the rows of C may all fall into one set of the L1 cache.
template <Index Rows, Index Columns>
class BlockWalk {
 public:
  BlockWalk(Index a_block_bytes, Index b_block_bytes) : a_block_bytes_(a_block_bytes), b_block_bytes_(b_block_bytes) {}

  // Calls `multiply(block)` for each tile, and within it for each block in order.
  template <class Multiply>
  void run(const PanelProduct& product, Multiply multiply) {
    const Matrix<float> totals{totals_, Columns, 1};
    const Index block_k = product.block_k, rows = std::min(Rows, product.rows);
    for (Index tile = 0; tile < product.tiles; ++tile) {
      const char *a = product.a, *b = product.b + tile * product.b_panel_bytes;
      Matrix<const float> bias_or_c = addend_of<Columns>(product, tile);
      for (Index left = product.size_k; left > 0; left -= block_k, a += a_block_bytes_, b += b_block_bytes_) {
        multiply(BlockProduct{reinterpret_cast<const float*>(a), reinterpret_cast<const float*>(b),
                              std::min(left, block_k), rows,
                              left > block_k ? totals : product.c.from(0, tile * Columns), bias_or_c});
        bias_or_c = totals;
      }
    }
  }

 private:
  alignas(64) float totals_[Rows * Columns];
  Index a_block_bytes_, b_block_bytes_;
};

}  // namespace imbrex::tile::cpu
