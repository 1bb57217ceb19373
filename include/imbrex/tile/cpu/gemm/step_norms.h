// The exact norm of each step of an operand along K, over all its lines.
#pragma once

#include <cfloat>
#include <cmath>

#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/rows/row_walk.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

// The sum of squares underflows and overflows long before the values do. The largest value then stands in.
struct StepSizes {
  float *squares, *largest;
};

template <class V>
void observe(V x, V& squares, V& largest) {
  squares = fma(x, x, squares);
  largest = max(abs(x), largest);
}

inline void observe(Floats x, VectorPair<Floats>& squares, VectorPair<Floats>& largest) {
  observe(x, squares.low, largest.low);
}

template <class T>
IMBREX_FLATTEN void measure_steps(Matrix<T> x, Index size_k, Index lines, StepSizes sizes) {
  if (x.column_stride == 1) {
    for (Index k = 0; k < size_k; ++k) {
      VectorPair<Floats> squares = 0.F, largest = 0.F;
      for_each_wide_cursor(
          0, lines, [&](auto at) { observe(at.load(Input<T>{x.at(k, 0), 2 * x.row_stride}), squares, largest); });
      sizes.squares[k] = fold_lanes(SumFold{}, squares.low + squares.high);
      sizes.largest[k] = fold_lanes(MaxFold{}, max(largest.low, largest.high));
    }
    return;
  }
  std::fill_n(sizes.squares, size_k, 0.F);
  std::fill_n(sizes.largest, size_k, 0.F);
  const auto observe_lines = [&](Index line, auto count) {
    for_each_cursor(0, size_k, [&](auto at) {
      Floats squares = at.load(sizes.squares), largest = at.load(sizes.largest);
      unrolled<count>(
          [&](auto i) { observe(at.load(Input<T>{x.at(0, line + i), count * x.column_stride}), squares, largest); });
      at.store(sizes.squares, squares);
      at.store(sizes.largest, largest);
    });
  };
  Index line = 0;
  for (; line + 4 <= lines; line += 4) observe_lines(line, std::integral_constant<Index, 4>{});
  for (; line < lines; ++line) observe_lines(line, std::integral_constant<Index, 1>{});
}

inline void add_squares(StepSizes sizes, Span steps, double* totals) {
  for (Index k = steps.first; k < steps.end(); ++k) {
    const double least = static_cast<double>(sizes.largest[k]) * sizes.largest[k];
    totals[k] += sizes.squares[k] > FLT_MAX || sizes.squares[k] < least ? least : sizes.squares[k];
  }
}

// An operand needs an axis of adjacent elements, and may have no lines.
inline void measure_step_norms(const Context& context, Pair<Operand> operands, Index size_k, Pair<double*> norms) {
  // The pieces are small enough to share out. The shape alone fixes them, since they fix the order of the sums.
  constexpr Index most_pieces = 64;
  const auto reads_whole_steps = [](Operand operand) { return operand.lines == 0 || operand.has_adjacent_lines(); };
  const Index piece_k = reads_whole_steps(operands.first) && reads_whole_steps(operands.second) ? 64 : 1024;
  Temporaries temporaries(context);
  const Index down = ceil_div(size_k, piece_k), stride = round_up(size_k, line_floats);
  const auto parts_of = [&](Operand operand) {
    return std::min(ceil_div(operand.lines, 512), ceil_div(most_pieces, down));
  };
  const Index a_parts = parts_of(operands.first), parts = a_parts + parts_of(operands.second);
  auto* partials = temporaries.take<float>(2 * parts * stride);
  const auto sizes_of = [&](Index part, Index k) {
    return StepSizes{partials + 2 * part * stride + k, partials + (2 * part + 1) * stride + k};
  };

  const int workers = workers_for(context, parts * down, (operands.first.lines + operands.second.lines) * size_k);
  for_each_task(context, parts * down, workers, [&](Index task, int /*worker*/) {
    const Index part = task / down, k = task % down * piece_k;
    const Operand operand = part < a_parts ? operands.first : operands.second;
    const Index own = part < a_parts ? part : part - a_parts, first = share(operand.lines, parts_of(operand), own);
    with_elements(operand.matrix.from(k, first), [&](auto x) {
      measure_steps(x, std::min(piece_k, size_k - k), share(operand.lines, parts_of(operand), own + 1) - first,
                    sizes_of(part, k));
    });
  });

  for_each_span(context, size_k, 16 * line_floats, 4 * parts + 12, [&](Span steps) {
    for (double* totals : {norms.first, norms.second}) std::fill_n(totals + steps.first, steps.count, 0);
    for (Index part = 0; part < parts; ++part) {
      add_squares(sizes_of(part, 0), steps, part < a_parts ? norms.first : norms.second);
    }
    for (double* totals : {norms.first, norms.second}) {
      for (Index k = steps.first; k < steps.end(); ++k) totals[k] = std::sqrt(totals[k]);
    }
  });
}

}  // namespace imbrex::tile::cpu
