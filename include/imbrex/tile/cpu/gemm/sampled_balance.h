// Evens out the two operands of an int8 product along K, as balance.h does for int16, from a sample of their lines.
//
// The factors change no product, so an estimate costs only accuracy, and spares a pass over memory. Each line has a
// scale of its own, so it counts as if its norm were one: otherwise one huge token would set the factors for all.
#pragma once

#include "imbrex/tile/cpu/gemm/centring.h"
#include "imbrex/tile/cpu/gemm/pack_int8.h"
#include "imbrex/tile/cpu/gemm/step_norms.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

// The arrays of both operands' Scaling, in one piece of memory.
class Int8Factors {
 public:
  // The arrays go on with zeros to the end of the last block, and a vector further.
  static Index stride(Index size_k) { return round_up(size_k, int8_block_k(size_k)) + line_floats; }
  static Index floats(Index size_k) { return 4 * stride(size_k); }

  Int8Factors(float* memory, Index size_k) : memory_(memory), size_k_(size_k), stride_(stride(size_k)) {}

  Scaling of_a() const { return {memory_, memory_ + 2 * stride_, 1}; }
  Scaling of_b() const { return {memory_ + stride_, memory_ + 3 * stride_, 1}; }

  struct Steps {
    Floats factor;  // of A
    Floats a_squares, b_squares;
  };

  // `balance(at)` describes the steps at a cursor.
  template <class Balance>
  void fill(Balance balance) const {
    std::fill_n(memory_, floats(size_k_), 0.F);
    for_each_cursor(0, size_k_, [&](auto at) {
      const auto [factor, a_squares, b_squares] = balance(at);
      const Floats sign = signs(Bits::lane_numbers() + static_cast<std::uint32_t>(at.column)) * (1 / hadamard_gain);
      at.store(memory_, sign * factor);
      at.store(memory_ + stride_, sign / factor);
      at.store(memory_ + 2 * stride_, b_squares / (factor * factor));
      at.store(memory_ + 3 * stride_, a_squares * (factor * factor));
    });
  }

 private:
  // Fixed and irregular, so that the transform does not gather a smooth line into one output.
  static Floats signs(Bits k) {
    Bits mixed = (k + 1U) * 0x9e3779b1U;
    mixed = (mixed ^ (mixed >> 15)) * 0x85ebca6bU;
    return from_bits((mixed & 0x80000000U) | to_bits(Floats(1.F)));
  }

  float* memory_;
  Index size_k_, stride_;
};

class LineSample {
 public:
  static constexpr Index run_lines = 16;

  explicit LineSample(Operand operand)
      : operand_(operand),
        runs_(std::min(ceil_div(operand.lines, run_lines), std::clamp<Index>(operand.lines / 256, 4, 8))) {}

  Index runs() const { return runs_; }

  // Gives each step's sum of squares over one run of lines. `scratch` has room for those.
  IMBREX_FLATTEN void measure(Index run, Index size_k, float* squares, float* scratch) const {
    const Index end = share(operand_.lines, runs_, run + 1);
    Index first = share(operand_.lines, runs_, run);
    const Index count = std::min(end - first, run_lines);
    Operand some = operand_;
    if (some.has_adjacent_lines()) {
      first = first / run_lines * run_lines;
      some.matrix = some.matrix.from(0, first);
      if (some.centre != nullptr) some.centre += first;
    } else {  // lines that share no cache line may as well be spread out. An odd spacing avoids a batch's period
      some.matrix = some.matrix.from(0, first);
      some.matrix.column_stride *= (std::max<Index>(1, (end - first) / run_lines) - 1) | 1;
    }
    const Matrix<const float> x = floats_of(some, count, size_k, scratch);
    std::fill_n(squares, size_k, 0.F);
    for (Index line = 0; line < count; ++line) {
      const float* values = x.at(line, 0);
      VectorPair<Floats> total = 0.F;
      for_each_wide_cursor(0, size_k, [&](auto at) { add_square(at.load(values), total); });
      const float norm = fold_lanes(SumFold{}, total.low + total.high);
      if (norm <= 1e-36F || !std::isfinite(norm)) continue;
      for_each_cursor(0, size_k, [&](auto at) {
        at.store(squares, fma(at.load(values) * (1 / norm), at.load(values), at.load(squares)));
      });
    }
  }

 private:
  static Matrix<const float> floats_of(Operand operand, Index count, Index size_k, float* scratch) {
    const AnyMatrix lines = operand.matrix.transposed();
    if (lines.is_float() && lines.column_stride == 1 && operand.centre == nullptr) return lines.as<const float>();
    const Index stride = round_up(size_k, line_floats) | line_floats;  // odd in cache lines
    stage(lines, count, size_k, scratch, stride);
    if (operand.centre != nullptr)
      subtract_centre({scratch, stride, 1}, count, size_k, operand.centre, !operand.has_adjacent_lines());
    return {scratch, stride, 1};
  }

  static void add_square(VectorPair<Floats> x, VectorPair<Floats>& total) { total = fma(x, x, total); }
  static void add_square(Floats x, VectorPair<Floats>& total) { total.low = fma(x, x, total.low); }

  Operand operand_;
  Index runs_;
};

// Adds the runs' squares into the first's, relative to the usual step. If all are zero, they become equal.
inline void join_runs(float* squares, Index runs, Index stride, Index size_k) {
  constexpr float floor = 1e-6F;
  Floats roots = 0.F;
  for_each_cursor(0, size_k, [&](auto at) {
    Floats total = at.load(squares);
    for (Index run = 1; run < runs; ++run) total = total + at.load(squares + run * stride);
    at.store(squares, total);
    roots = roots + sqrt(sqrt(total));
  });
  const float root = fold_lanes(SumFold{}, roots) / static_cast<float>(size_k), usual = root * root * root * root;
  const float scale = usual > 1e-30F ? 1 / usual : 0;
  for_each_cursor(0, size_k, [&](auto at) { at.store(squares, fma(at.load(squares), scale, floor)); });
}

// A step that the sample found empty need not be so in the other lines, so balancing takes none to be far below the
// usual. The guard has to see what was found: a huge value that meets zeros adds error, and no signal.
inline Floats norm_to_balance(Floats squares) { return sqrt(squares + 0.1F); }

// Equal norms make the error least.
inline void balance_by_sample(const Context& context, Pair<Operand> operands, Index size_k,
                              const Int8Factors& factors) {
  const LineSample of_a(operands.first), of_b(operands.second);
  const Index runs = of_a.runs() + of_b.runs(), stride = round_up(size_k, line_floats) + line_floats;
  const int workers = workers_for(context, runs, runs * LineSample::run_lines * size_k);
  Temporaries temporaries(context);
  auto* a = temporaries.take<float>(runs * stride);
  float* b = a + of_a.runs() * stride;
  const WorkerScratch scratch(temporaries, workers, LineSample::run_lines * stride);
  for_each_task(context, runs, workers, [&](Index run, int worker) {
    const bool is_of_a = run < of_a.runs();
    (is_of_a ? of_a : of_b).measure(is_of_a ? run : run - of_a.runs(), size_k, a + run * stride, scratch[worker]);
  });
  join_runs(a, of_a.runs(), stride, size_k);
  join_runs(b, of_b.runs(), stride, size_k);
  factors.fill([&](auto at) {
    const Floats a_squares = at.load(a), b_squares = at.load(b);
    return Int8Factors::Steps{sqrt(norm_to_balance(b_squares) / norm_to_balance(a_squares)), a_squares, b_squares};
  });
}

// Balances an operand that is packed before the other is known. All the steps get one norm, so that small ones keep
// their digits whatever the other operand turns out to be. That needs every step's norm, and not a sample. Returns
// false if the operand is not finite, is near the ends of float's range, or has no axis of adjacent elements.
inline bool equalise(const Context& context, Operand operand, bool is_a, Index size_k, const Int8Factors& factors) {
  if (operand.matrix.row_stride != 1 && operand.matrix.column_stride != 1) return false;
  Temporaries temporaries(context);
  auto* exact = temporaries.take<double>(2 * size_k);
  auto* norms = temporaries.take<float>(size_k);
  measure_step_norms(context, {operand, {}}, size_k, {exact, exact + size_k});
  const auto is_in_range = [](double norm) { return norm == 0 || (norm > 1e-12 && norm < 1e12); };
  if (!std::all_of(exact, exact + size_k, is_in_range)) return false;
  std::copy_n(exact, size_k, norms);
  factors.fill([&](auto at) {
    const Floats norm = max(at.load(norms), 1e-15F);  // a step of zeros silences the other operand's
    return Int8Factors::Steps{is_a ? 1.F / norm : norm, 1.F, 1.F};
  });
  return true;
}

}  // namespace imbrex::tile::cpu
