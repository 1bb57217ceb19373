// Evaluates a formula. Each step runs over a short block of a row, so the values in between never leave L1.
#pragma once

#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/formula_work.h"
#include "imbrex/tile/functions.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

class FormulaSchedule {
 public:
  explicit FormulaSchedule(const FormulaWork& work)
      : work_(work),
        last_(work.steps[work.step_count - 1]),
        element_steps_(work.step_count - static_cast<int>(reduces(last_.operation))) {
    assign_buffers();
  }

  void run(const Context& context) const {
    const Index task_rows = ceil_div(elements_per_worker, work_.columns), tasks = ceil_div(work_.rows, task_rows);
    const int workers = workers_for(context, tasks, work_.rows * work_.columns);
    Temporaries temporaries(context);
    const WorkerScratch scratch(temporaries, workers, buffers_ * block);
    for_each_task(context, tasks, workers, [&](Index task, int worker) {
      std::fill_n(scratch[worker], buffers_ * block, 0.F);  // A step also reads a little past the end of a row.
      for (Index row = task * task_rows; row < std::min((task + 1) * task_rows, work_.rows); ++row)
        run_row(row, scratch[worker]);
    });
  }

 private:
  static constexpr Index block = 512, pair = Index{2} * width;
  using Lanes = VectorPair<Floats>;

  // A value's elements in the current block. One that is the same along a row has a step of zero.
  struct Value {
    const float* data;
    Index step;

    Lanes next() {
      const float* first = std::exchange(data, data + step);
      return {load(first), load(first + width)};
    }
  };

  // Unlike MaxFold, this keeps a NaN, as PyTorch's `amax` does.
  struct MaxOrNanFold {
    static constexpr float identity = -infinity;
    template <class V>
    V operator()(V total, V next) const {
      return where(next <= infinity, max(next, total), next);
    }
  };

  // Each input has a buffer of its own. A step takes the buffer of an earlier step's value that is no longer needed.
  void assign_buffers() {
    int last_use[FormulaWork::most_values] = {}, holder[FormulaWork::most_values] = {};
    for (int step = 0; step < work_.step_count; ++step) {
      for (const int operand : work_.steps[step].operands) last_use[operand] = step;
    }
    for (; buffers_ < work_.input_count; ++buffers_) buffer_of_[buffers_] = buffers_;
    for (int step = 0; step < element_steps_; ++step) {
      int buffer = work_.input_count;
      while (buffer < buffers_ && last_use[holder[buffer]] > step) ++buffer;
      buffers_ = std::max(buffers_, buffer + 1);
      holder[buffer] = work_.input_count + step;
      buffer_of_[holder[buffer]] = buffer;
    }
  }

  void run_row(Index row, float* scratch) const {
    Value values[FormulaWork::most_values];
    Floats total = last_.operation == Operation::row_max ? MaxOrNanFold::identity : SumFold::identity;
    for (Index column = 0; column < work_.columns; column += block) {
      const Index count = std::min(block, work_.columns - column);
      for (int input = 0; input < work_.input_count; ++input) {
        if (column == 0 || work_.inputs[input].column_stride != 0)
          values[input] = fetch(work_.inputs[input].from(row, column), count, scratch + input * block);
      }
      for (int step = 0; step < element_steps_; ++step) {
        float* result = scratch + buffer_of_[work_.input_count + step] * block;
        run_step(work_.steps[step], values, count, result);
        values[work_.input_count + step] = {result, pair};
      }
      if (last_.operation == Operation::row_sum) {
        total = total + fold_block(SumFold{}, values[last_.operands[0]], count);
      } else if (last_.operation == Operation::row_max) {
        total = MaxOrNanFold{}(total, fold_block(MaxOrNanFold{}, values[last_.operands[0]], count));
      } else {
        unstage(values[work_.input_count + element_steps_ - 1].data, 0, 1, count, work_.out.from(row, column));
      }
    }
    if (!reduces(last_.operation)) return;
    const float result =
        last_.operation == Operation::row_sum ? fold_lanes(SumFold{}, total) : fold_lanes(MaxOrNanFold{}, total);
    *work_.out.as<float>().at(row, 0) = result;
  }

  static Value fetch(AnyMatrix from, Index count, float* buffer) {
    if (from.is_float() && from.column_stride == 1 && count % pair == 0) return {from.as<const float>().data, pair};
    const bool is_uniform = from.column_stride == 0;
    stage(from, 1, is_uniform ? pair : count, buffer, 0);
    return {buffer, is_uniform ? 0 : pair};
  }

  IMBREX_FLATTEN static void run_step(const FormulaStep& step, const Value* values, Index count, float* result) {
    Value a = values[step.operands[0]], b = values[step.operands[1]], c = values[step.operands[2]];
    const auto each = [&](auto next) {
#pragma GCC unroll 2
      for (Index column = 0; column < count; column += pair) WideCursor(column).store(result, next());
    };
    const auto as_number = [](VectorPair<Mask> mask) { return where(mask, Lanes(1.F), Lanes(0.F)); };
    switch (step.operation) {
      case Operation::add: return each([&] { return a.next() + b.next(); });
      case Operation::subtract: return each([&] { return a.next() - b.next(); });
      case Operation::multiply: return each([&] { return a.next() * b.next(); });
      case Operation::divide: return each([&] { return a.next() / b.next(); });
      case Operation::less: return each([&] { return as_number(a.next() < b.next()); });
      case Operation::less_or_equal: return each([&] { return as_number(a.next() <= b.next()); });
      case Operation::equal: return each([&] { return as_number(a.next() == b.next()); });
      case Operation::not_equal: return each([&] { return as_number(a.next() != b.next()); });
      case Operation::negate: return each([&] { return -a.next(); });
      case Operation::exp: return each([&] { return exp(a.next()); });
      case Operation::tanh: return each([&] { return tanh(a.next()); });
      case Operation::where: return each([&] { return where(a.next() != Lanes(0.F), b.next(), c.next()); });
      case Operation::row_sum:
      case Operation::row_max: return;
    }
  }

  template <class Fold>
  static Floats fold_block(Fold fold, Value value, Index count) {
    Lanes total = Fold::identity;
    Index column = 0;
    for (; column + pair <= count; column += pair) total = fold(total, value.next());
    if (column < count) {
      const int left = static_cast<int>(count - column);
      const VectorPair<Mask> is_inside{first_lanes(left), first_lanes(std::max(left - width, 0))};
      total = fold(total, where(is_inside, value.next(), Lanes(Fold::identity)));
    }
    return fold(total.low, total.high);
  }

  const FormulaWork& work_;
  const FormulaStep& last_;
  int element_steps_, buffers_ = 0;
  int buffer_of_[FormulaWork::most_values] = {};
};

inline void evaluate_formula(const Context& context, const FormulaWork& work) { FormulaSchedule(work).run(context); }

}  // namespace imbrex::tile::cpu
