// Holds the parts of a rounded product that are computed in float, and puts them into C as it is finished.
#pragma once

#include "imbrex/tile/cpu/gemm/low_rank_update.h"

namespace imbrex::tile::cpu {

struct Indices {
  const Index* first = nullptr;
  Index count = 0;

  const Index* begin() const { return first; }
  const Index* end() const { return first + count; }
};

// Some rows of C, or some columns, in rising order. Each has a row of `values`.
struct ExactLines {
  Indices numbers;
  Matrix<float> values;

  // Overwrites a part of each of them that is among `lines`. A line is a row of `c`.
  void write(Matrix<float> c, Span lines, Span along) const {
    const Index* line = std::lower_bound(numbers.begin(), numbers.end(), lines.first);
    for (; line != numbers.end() && *line < lines.end(); ++line) {
      for (Index i = along.first; i < along.end(); ++i) *c.at(*line, i) = *values.at(line - numbers.first, i);
    }
  }
};

struct FloatParts {
  LowRankUpdate outliers;  // This is the share of the steps that were left out.
  ExactLines rows, columns;

  void write(Matrix<float> c, Span some_rows, Span some_columns) const {
    if (outliers.rank > 0) add_update(outliers, c, some_rows, some_columns);
    rows.write(c, some_rows, some_columns);
    columns.write(c.transposed(), some_columns, some_rows);
  }
};

}  // namespace imbrex::tile::cpu
