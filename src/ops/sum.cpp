// Sums over any axes, as sums of rows and of columns. How they are cut depends on the layout alone.
#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

// Longer rows are cut into pieces of this length, so that a few rows can occupy many threads.
constexpr Index piece = 4096;

bool is_long(const Tensor& input) { return input.sizes[-1] >= 4 * piece && input.rank() < max_rank; }

// Both kinds of sum give `out` the input's rank.
void sum_rows(const Context& context, const Tensor& input, const Tensor& out) {
  const int last = input.rank() - 1;
  const auto launch = [&](const Tensor& part, const Tensor& totals) {
    rows(context, kernels::SumRows<float>{}, part.sizes, {part, totals});
  };
  if (!is_long(input)) return launch(input, out.selected(last, 0));

  const Index length = input.sizes[last], whole = length / piece;
  Staging staging(context);
  const Tensor partials = staging.empty(input.sizes.without_last(1) + Dims{whole + 1});
  launch(input.narrowed(last, 0, whole * piece).split(last, piece), partials.narrowed(last, 0, whole));
  launch(input.narrowed(last, whole * piece, length % piece), partials.selected(last, whole));
  sum_rows(context, partials, out);
}

void sum_columns(const Context& context, const Tensor& input, int axis, const Tensor& out) {
  const auto launch = [&](const Tensor& part, const Tensor& totals) {
    const int row = part.rank() - 2;
    const Tensor matrices = part.moved(axis, row);
    rows(context, kernels::SumColumns<float>{}, matrices.sizes, {matrices, totals.moved(axis, row)});
  };
  if (!is_long(input)) return launch(input, out);

  const int last = input.rank() - 1;
  const Index rest = input.sizes[last] % piece, whole = input.sizes[last] - rest;
  launch(input.narrowed(last, 0, whole).split(last, piece), out.narrowed(last, 0, whole).split(last, piece));
  launch(input.narrowed(last, whole, rest), out.narrowed(last, whole, rest));
}

}  // namespace

void sum(const Context& context, const Tensor& input, const Tensor& out) {
  const Check check("sum");
  check.type("input", input);
  check.broadcasts("out", out, input.sizes);
  if (input.elements() == 0) return fill(context, out, 0);

  tile::Work work{shape_of(input.sizes), {view_of(input), view_of(out)}};
  simplify(work, 2, 0, max_rank);
  Tensor terms{input.data, input.dtype, {}, {}}, totals{out.data, out.dtype, {}, {}};
  int summed_axes = 0, innermost = 0;
  for (int axis = 0; axis < max_rank; ++axis) {
    const Index size = work.shape.sizes[axis], out_stride = work.operands[1].strides[axis];
    if (size == 1) continue;
    if (out_stride == 0) {
      innermost = terms.rank();
      ++summed_axes;
    }
    terms = {input.data, input.dtype, terms.sizes + Dims{size}, terms.strides + Dims{work.operands[0].strides[axis]}};
    totals = {out.data, out.dtype, totals.sizes + Dims{out_stride == 0 ? 1 : size}, totals.strides + Dims{out_stride}};
  }
  if (summed_axes == 0) return copy(context, terms, totals);

  Staging staging(context);
  if (summed_axes > 1) {
    Dims partly_summed = terms.sizes;
    partly_summed[innermost] = 1;
    totals = staging.stand_in(totals, partly_summed);
  }
  innermost == terms.rank() - 1 ? sum_rows(context, terms, totals) : sum_columns(context, terms, innermost, totals);
  staging.finish();
}

}  // namespace imbrex::ops
