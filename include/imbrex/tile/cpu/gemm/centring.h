// An output layer's weight has a large mean over its vocabulary. Softmax cancels that mean's share of the logits and
// of their gradient, but not the rounding errors that it multiplies. So such a B is packed without an estimate of its
// mean, and the driver adds that share to C in float, as a product of a column and a row.
#pragma once

#include <cmath>

#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

// `centre` has an element for each column, or else for each row.
inline void subtract_centre(Matrix<float> x, Index rows, Index columns, const float* centre, bool by_column) {
  for (Index row = 0; row < rows; ++row) {
    for_each_cursor(0, columns, [&](auto at) {
      at.store(x.at(row, 0), at.load(x.at(row, 0)) - (by_column ? at.load(centre) : Floats(centre[row])));
    });
  }
}

// Returns the mean of some of B's rows in memory, if it has far more rows than they are long, or else null. The mean
// ends with a block of zeros.
inline const float* centre_of(const Context& context, Temporaries& temporaries, Operand b, Index size_k) {
  constexpr Index least_ratio = 8, samples = 256;
  const bool by_steps = b.has_adjacent_lines();
  const AnyMatrix x = by_steps ? b.matrix : b.matrix.transposed();
  const Index rows = by_steps ? size_k : b.lines, length = by_steps ? b.lines : size_k;
  if (x.column_stride != 1 || rows < least_ratio * std::max(length, samples)) return nullptr;
  const Index padded = round_up(length, scale_k) + scale_k;
  auto* centre = temporaries.take<float>(padded);
  std::fill_n(centre, padded, 0.F);
  for_each_span(context, length, 8 * line_floats, samples, [&](Span part) {
    with_elements(x, [&](auto matrix) {
      for (Index sample = 0; sample < samples; ++sample) {
        const auto* row = matrix.at(sample * (rows / samples), 0);
        for_each_cursor(part.first, part.end(),
                        [&](auto at) { at.store(centre, fma(at.load(row), 1.F / samples, at.load(centre))); });
      }
    });
  });
  for_each_cursor(0, length, [&](auto at) {  // an infinity must stay where it is
    at.store(centre, where(abs(at.load(centre)) < infinity, at.load(centre), 0.F));
  });
  return centre;
}

// Adds the centre's share to some rows of C. Packing has summed A's rows: times the centre, if that runs along K.
inline void add_centre(const PackedMatrix& a, Operand b, Span rows, Span columns, Matrix<float> c) {
  for (Index row = rows.first; row < rows.end(); ++row) {
    float sum = 0;
    for (Index block = 0; block < a.blocks; ++block) sum += a.sums[block * a.stride + row];
    if (!(std::abs(sum) < infinity)) continue;  // the row's own infinity is in C already
    for_each_cursor(columns.first, columns.end(), [&](auto at) {
      at.store(c.at(row, 0), fma(b.has_adjacent_lines() ? at.load(b.centre) : Floats(1.F), sum, at.load(c.at(row, 0))));
    });
  }
}

}  // namespace imbrex::tile::cpu
