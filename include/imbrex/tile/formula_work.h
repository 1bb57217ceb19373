// Describes a formula: element-wise steps on matrices, which are chosen at run time and done in one pass over memory.
#pragma once

#include "imbrex/tile/view.h"

namespace imbrex::tile {

// A comparison gives one or zero. Only a formula's last step may reduce its rows.
enum class Operation : std::uint8_t {
  add,
  subtract,
  multiply,
  divide,
  less,
  less_or_equal,
  equal,
  not_equal,
  negate,
  exp,
  tanh,
  where,
  row_sum,
  row_max,
};

constexpr bool reduces(Operation operation) { return operation >= Operation::row_sum; }

// Values are numbered from the inputs on, and each step makes the next. An unused operand repeats the first.
struct FormulaStep {
  Operation operation;
  int operands[3];
};

struct FormulaWork {
  static constexpr int most_values = 64;

  Index rows = 0, columns = 0;
  int input_count = 0, step_count = 0;
  AnyMatrix inputs[most_values];  // A stride of zero broadcasts.
  FormulaStep steps[most_values] = {};
  AnyMatrix out;  // It gets the last value, and has one column if that is a reduction.
};

}  // namespace imbrex::tile
