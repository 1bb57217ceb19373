// Checks a formula, and hands it to the CPU's target.
#include "imbrex/tile/formula_work.h"
#include "ops/check.h"
#include "ops/launch.h"

namespace imbrex::ops {
namespace {

tile::AnyMatrix matrix_of(const Tensor& tensor) {
  const tile::View view = view_of(tensor);
  return {view.data, view.row_stride(), view.column_stride(), view.format};
}

// Returns step `number` of `steps`, which may use so many `values`.
tile::FormulaStep checked_step(const Check& check, const Tensor& steps, Index number, int values) {
  const auto field = [&](Index column, Index end) {
    const Index value = static_cast<const Index*>(steps.data)[number * steps.strides[0] + column * steps.strides[1]];
    if (value < 0 || value >= end) check.fail("step " + std::to_string(number) + " is not valid");
    return static_cast<int>(value);
  };
  const bool is_last = number + 1 == steps.sizes[0];
  const Index operations =
      is_last ? static_cast<Index>(tile::Operation::row_max) + 1 : static_cast<Index>(tile::Operation::row_sum);
  return {static_cast<tile::Operation>(field(0, operations)), {field(1, values), field(2, values), field(3, values)}};
}

}  // namespace

void evaluate_formula(const Context& context, const std::vector<Tensor>& inputs, const Tensor& steps, const Dims& sizes,
                      const Tensor& out) {
  const Check check("formula");
  if (!target_of(context).traits.has_cpu_kernels) check.fail("it runs only on a CPU's own target");
  if (sizes.rank() != 2 || sizes[0] < 1 || sizes[1] < 1) check.fail("sizes must be those of a matrix with elements");
  if (steps.rank() != 2) check.fail("steps must be a matrix");
  check.shape("steps", steps, {steps.sizes[0], 4}, int64);
  if (steps.sizes[0] < 1 || static_cast<Index>(inputs.size()) + steps.sizes[0] > tile::FormulaWork::most_values)
    check.fail("it must have a step, and at most 64 inputs and steps");

  tile::FormulaWork work;
  work.rows = sizes[0];
  work.columns = sizes[1];
  for (const Tensor& input : inputs) {
    check.broadcasts("an input", input, sizes);
    work.inputs[work.input_count++] = matrix_of(input);
  }
  for (int& number = work.step_count; number < steps.sizes[0]; ++number)
    work.steps[number] = checked_step(check, steps, number, work.input_count + number);
  const bool reduces = tile::reduces(work.steps[work.step_count - 1].operation);
  check.shape("out", out, {sizes[0], reduces ? 1 : sizes[1]});
  if (reduces && out.is_half()) check.fail("a reduction's result must be float32");
  work.out = matrix_of(out);
  target_of(context).evaluate_formula(context, work);
}

}  // namespace imbrex::ops
