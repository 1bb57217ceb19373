// The `gemm` schedule, with sums in double precision.
#pragma once

#include <numeric>

#include "imbrex/tile/checked/rows.h"

namespace imbrex::tile::checked {

// One matrix of a batch, each element of which has passed the checks once.
struct Checked {
  Index columns = 0;
  std::vector<double> values;

  Checked() = default;
  Checked(const Memory& memory, const Shape& shape, Index entry, Index rows, Index columns) : columns(columns) {
    for (Index i = 0; i < rows * columns; ++i)
      values.push_back(memory.read(memory.offset(shape, entry, i / columns, i % columns)));
  }

  const double* row(Index number) const { return values.data() + number * columns; }

  void add_row_to(double* sums, Index number, double factor) const {
    for (Index column = 0; column < columns; ++column) sums[column] += factor * row(number)[column];
  }
};

// Calls finish(entry, row, products).
template <class Finish>
void multiply(Progress& progress, const GemmWork& work, Finish finish) {
  const Shape& shape = work.result.shape;
  const Memory all_a(progress, "a", work.a), all_b(progress, "b", work.b),
      bias_or_c(progress, "the bias or C", work.bias_or_c);
  Checked a, b;
  for_each_row(progress, shape, [&](Index entry, Index row) {
    if (row == 0) {
      a = {all_a, shape, entry, shape.rows(), work.size_k};
      b = {all_b, shape, entry, work.size_k, shape.columns()};
    }
    std::vector<double> sums(shape.columns());
    for (Index k = 0; k < work.size_k; ++k) b.add_row_to(sums.data(), k, a.row(row)[k]);
    for (Index column = 0; !bias_or_c.is_absent() && column < shape.columns(); ++column)
      sums[column] += bias_or_c.read(bias_or_c.offset(shape, entry, row, column));
    finish(entry, row, std::vector<float>(sums.begin(), sums.end()));
  });
  if (work.bias_gradient == nullptr) return;
  std::vector<double> sums(work.sums_b ? shape.columns() : 0);
  for (Index k = 0; work.sums_b && k < work.size_k; ++k) b.add_row_to(sums.data(), k, 1);
  for (Index row = 0; !work.sums_b && row < shape.rows(); ++row)
    sums.push_back(std::accumulate(a.row(row), a.row(row + 1), 0.0));
  std::copy(sums.begin(), sums.end(), work.bias_gradient);
}

template <class Body>
void gemm([[maybe_unused]] const Body& body, const GemmWork& work) {
  Progress progress{name_of<Body>()};
  const Shape& shape = work.result.shape;
  Memory c(progress, "the product", work.result.operands[0]);
  const auto write = [&](Index entry, Index row, const std::vector<float>& products) {
    for (Index i = 0; i < shape.columns(); ++i) c.write(c.offset(shape, entry, row, i), products[i]);
  };
  if constexpr (Body::Operands::size == 0) {
    multiply(progress, work, write);
  } else {
    RowArguments<typename Body::Operands> arguments(progress, work.result);
    multiply(progress, work, [&](Index entry, Index row, const std::vector<float>& products) {
      write(entry, row, products);
      arguments.map(body, entry, row, products.data());
    });
  }
}

}  // namespace imbrex::tile::checked
