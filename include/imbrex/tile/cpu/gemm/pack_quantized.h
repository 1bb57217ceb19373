// Packs a block of B straight from a quantised weight. Each worker widens what it packs, so the floats stay in its own
// cache and no other worker waits for them.
#pragma once

#include "imbrex/tile/cpu/gemm/pack.h"
#include "imbrex/tile/cpu/gemm/quantized.h"

namespace imbrex::tile::cpu {

// Widens the blocks of one row that hold `columns`, and returns the place in `buffer` of the first of those columns.
// The buffer needs room for two blocks more than the columns.
inline const float* widen_columns(const QuantizedMatrix& matrix, Index row, Span columns, float* buffer) {
  const Index first = columns.first / QuantizedMatrix::block_size;
  const Index end = ceil_div(columns.end(), QuantizedMatrix::block_size);
  const std::uint8_t* bytes = matrix.block(row * matrix.blocks + first);
  // Rows are far apart, so the hardware does not foresee the ones to come.
  const Index ahead = matrix.bytes_of(4 * matrix.blocks), length = matrix.bytes_of(end - first);
  for (Index at = 0; at < length + 64; at += 64) prefetch(bytes, ahead + at);
  if (matrix.table != nullptr) {
    const Index scale = ((row + 4) * matrix.blocks + first) >> matrix.scale_shift;
    prefetch(static_cast<const char*>(matrix.scales), scale * matrix.table->scale_bytes());
  }
  decode_blocks(matrix, {row * matrix.blocks + first, end - first}, buffer);
  return buffer + columns.first % QuantizedMatrix::block_size;
}

// B is the matrix's transpose, as in a forward pass, so a panel holds some of the matrix's rows.
inline void pack_quantized_rows(const QuantizedMatrix& matrix, Span rows, Index first_k, PanelsOfB packed) {
  constexpr Index stride = isa::gemm_k + 2 * QuantizedMatrix::block_size;
  alignas(64) float buffer[width * stride];
  const Index skipped = first_k % QuantizedMatrix::block_size;
  for (Index done = 0; done < rows.count; done += width) {
    const Index columns = std::min<Index>(width, rows.count - done);
    for (Index i = 0; i < columns; ++i)
      widen_columns(matrix, rows.first + done + i, {first_k, packed.size_k}, buffer + i * stride);
    stage<float>({buffer + skipped, 1, stride}, packed.size_k, columns, packed.panel(done) + done % panel_columns,
                 panel_columns);
  }
}

// B is the matrix itself, as in a backward pass, so one of its rows gives a step of K to each panel.
inline void pack_quantized_columns(const QuantizedMatrix& matrix, Index first_k, Span columns, PanelsOfB packed) {
  constexpr Index most_columns = 16 * panel_columns;
  alignas(64) float buffer[most_columns + 2 * QuantizedMatrix::block_size];
  for (Index done = 0; done < columns.count; done += most_columns) {
    const Index count = std::min(most_columns, columns.count - done);
    for (Index k = 0; k < packed.size_k; ++k) {
      const float* values = widen_columns(matrix, first_k + k, {columns.first + done, count}, buffer);
      for_each_cursor(0, count, [&](auto at) {
        store(packed.panel(done + at.column) + k * panel_columns + at.column % panel_columns, at.load(values));
      });
    }
  }
}

}  // namespace imbrex::tile::cpu
