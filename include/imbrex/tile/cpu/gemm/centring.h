// An output layer's weight has a large mean over its vocabulary. Softmax cancels that mean's share of the logits and
// of their gradient, but not the rounding errors that it multiplies. So such a B is packed without an estimate of its
// mean, and the driver adds that share to C in float, as a product of a column and a row.
#pragma once

#include <cmath>

#include "imbrex/tile/cpu/gemm/stored_weight.h"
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

// A centre ends with a block of zeros.
inline Index centre_floats(Index length) { return round_up(length, scale_k) + scale_k; }

// Returns the mean of some of B's rows in memory, if it has far more rows than they are long, or else null.
inline const float* centre_of(const Context& context, Temporaries& temporaries, const StoredWeight& b) {
  constexpr Index least_ratio = 8, samples = 256;
  const Index rows = b.rows(), length = b.columns();
  if (rows < least_ratio * std::max(length, samples)) return nullptr;
  auto* centre = temporaries.take<float>(centre_floats(length));
  std::fill_n(centre, centre_floats(length), 0.F);
  for_each_span(context, length, 8 * line_floats, samples, [&](Span part) {
    for (Index sample = 0; sample < samples; ++sample) {
      b.read_pieces(sample * (rows / samples), part, [&](Span piece, const float* values) {
        float* sums = centre + piece.first;
        for_each_cursor(0, piece.count,
                        [&](auto at) { at.store(sums, fma(at.load(values), 1.F / samples, at.load(sums))); });
      });
    }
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
