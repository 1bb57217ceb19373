// Estimates the size of each step of K in a product's operands, from a few runs of their lines.
#pragma once

#include <numeric>

#include "imbrex/tile/cpu/gemm/centring.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

// Chooses the lines of one operand that are sampled.
class LineSample {
 public:
  static constexpr Index run_lines = 16;

  struct Run {
    Matrix<const float> lines;
    Index count;
  };

  explicit LineSample(Operand operand)
      : operand_(operand),
        runs_(std::min(ceil_div(operand.lines, run_lines), std::clamp<Index>(operand.lines / 256, 4, 8))) {}

  Index runs() const { return runs_; }

  // The stride is an odd number of cache lines, which spreads the rows over the cache's sets.
  static Index scratch_stride(Index size_k) { return round_up(size_k, line_floats) | line_floats; }

  struct Choice {
    Span lines;  // Its count is that of the lines that are read.
    Index spacing;
  };

  Choice choice(Index run) const {
    const Index first = share(operand_.lines, runs_, run), available = share(operand_.lines, runs_, run + 1) - first;
    const Index count = std::min(available, run_lines);
    if (operand_.has_adjacent_lines()) return {{first / run_lines * run_lines, count}, 1};
    // Lines that share no cache line may as well be spread out. An odd spacing avoids a batch's period.
    return {{first, count}, (std::max<Index>(1, available / run_lines) - 1) | 1};
  }

  // Returns some steps of one run as rows of floats. They are copied to `scratch` unless they lie so already.
  Run read(Index run, Span steps, float* scratch) const {
    const Choice chosen = choice(run);
    const Index first = chosen.lines.first, count = chosen.lines.count;
    const bool is_adjacent = operand_.has_adjacent_lines();
    AnyMatrix lines = operand_.matrix.from(steps.first, first).transposed();
    lines.row_stride *= chosen.spacing;
    if (lines.is_float() && lines.column_stride == 1 && operand_.centre == nullptr)
      return {lines.as<const float>(), count};
    const Index stride = scratch_stride(steps.count);
    stage(lines, count, steps.count, scratch, stride);
    if (operand_.centre != nullptr) {
      subtract_centre({scratch, stride, 1}, count, steps.count, operand_.centre + (is_adjacent ? first : steps.first),
                      !is_adjacent);
    }
    return {{scratch, stride, 1}, count};
  }

 private:
  Operand operand_;
  Index runs_;
};

// Holds each step's sum of squares over both operands' samples, where every line counts as if its norm were one.
// Sums along K are taken in pieces of a fixed length, so the bits are the same however the work is shared. B may have
// no lines.
class SampledSquares {
 public:
  SampledSquares(const Context& context, Temporaries& temporaries, Pair<Operand> operands, Index size_k)
      : a_(operands.first),
        b_(operands.second),
        size_k_(size_k),
        runs_(a_.runs() + b_.runs()),
        pieces_(ceil_div(size_k, piece_k)),
        stride_(round_up(size_k, line_floats) + line_floats),
        squares_(temporaries.take<float>(runs_ * stride_)) {
    // Sharing out the pieces reads the sample twice, which pays only if many threads would otherwise be idle.
    const Index threads = context.threads.count;
    pieces_ >= 4 && threads >= 4 * runs_ ? measure_by_pieces(context) : measure_by_runs(context);
    join_runs(context);
  }

  // These return the squares at a cursor, relative to the usual step's. If all are zero, they become equal.
  template <class At>
  Floats of_a(At at) const {
    return fma(at.load(squares_of(0)), scales_.first, floor);
  }

  template <class At>
  Floats of_b(At at) const {
    return fma(at.load(squares_of(a_.runs())), scales_.second, floor);
  }

 private:
  static constexpr Index piece_k = 512, run_lines = LineSample::run_lines;
  static constexpr float floor = 1e-6F;

  float* squares_of(Index run) const { return squares_ + run * stride_; }
  Span piece(Index number) const { return {number * piece_k, std::min(piece_k, size_k_ - number * piece_k)}; }
  Index elements() const { return runs_ * run_lines * size_k_; }

  // A's runs come first, and then B's.
  LineSample::Run read(Index run, Span steps, float* scratch) const {
    return run < a_.runs() ? a_.read(run, steps, scratch) : b_.read(run - a_.runs(), steps, scratch);
  }

  static void add_square(VectorPair<Floats> x, VectorPair<Floats>& total) { total = fma(x, x, total); }
  static void add_square(Floats x, VectorPair<Floats>& total) { total.low = fma(x, x, total.low); }

  IMBREX_FLATTEN static float squared_norm(const float* values, Index count) {
    VectorPair<Floats> total = 0.F;
    for_each_wide_cursor(0, count, [&](auto at) { add_square(at.load(values), total); });
    return fold_lanes(SumFold{}, total.low + total.high);
  }

  // A line of zeros, or one that is not finite, is left out.
  IMBREX_FLATTEN static void add_line(const float* values, Index count, float norm, float* squares) {
    if (norm <= 1e-36F || !std::isfinite(norm)) return;
    for_each_cursor(0, count, [&](auto at) {
      at.store(squares, fma(at.load(values) * (1 / norm), at.load(values), at.load(squares)));
    });
  }

  void measure_by_runs(const Context& context) const {
    const int workers = workers_for(context, runs_, elements());
    Temporaries temporaries(context);
    const WorkerScratch scratch(temporaries, workers, run_lines * LineSample::scratch_stride(size_k_));
    for_each_task(context, runs_, workers, [&](Index number, int worker) {
      const LineSample::Run run = read(number, {0, size_k_}, scratch[worker]);
      std::fill_n(squares_of(number), size_k_, 0.F);
      for (Index line = 0; line < run.count; ++line) {
        float norm = 0;
        for (Index i = 0; i < pieces_; ++i) norm += squared_norm(run.lines.at(line, piece(i).first), piece(i).count);
        add_line(run.lines.at(line, 0), size_k_, norm, squares_of(number));
      }
    });
  }

  // The first region finds the lines' norms, and the second uses them.
  void measure_by_pieces(const Context& context) const {
    const Index tasks = runs_ * pieces_;
    const int workers = workers_for(context, tasks, elements());
    Temporaries temporaries(context);
    auto* norms = temporaries.take<float>(tasks * run_lines);
    const WorkerScratch scratch(temporaries, workers, run_lines * LineSample::scratch_stride(piece_k));
    for_each_task(context, tasks, workers, [&](Index task, int worker) {
      const Span steps = piece(task % pieces_);
      const LineSample::Run run = read(task / pieces_, steps, scratch[worker]);
      for (Index line = 0; line < run.count; ++line)
        norms[task * run_lines + line] = squared_norm(run.lines.at(line, 0), steps.count);
    });
    for_each_task(context, tasks, workers, [&](Index task, int worker) {
      const Index number = task / pieces_;
      const Span steps = piece(task % pieces_);
      const LineSample::Run run = read(number, steps, scratch[worker]);
      float* squares = squares_of(number) + steps.first;
      std::fill_n(squares, steps.count, 0.F);
      for (Index line = 0; line < run.count; ++line) {
        float norm = 0;
        for (Index i = 0; i < pieces_; ++i) norm += norms[(number * pieces_ + i) * run_lines + line];
        add_line(run.lines.at(line, 0), steps.count, norm, squares);
      }
    });
  }

  // Adds some runs' squares into the first run's, and returns the sum of the totals' fourth roots.
  float add_runs(Span runs, Span steps) const {
    Floats roots = 0.F;
    for_each_cursor(steps.first, steps.end(), [&](auto at) {
      Floats total = at.load(squares_of(runs.first));
      for (Index run = runs.first + 1; run < runs.end(); ++run) total = total + at.load(squares_of(run));
      at.store(squares_of(runs.first), total);
      roots = roots + sqrt(sqrt(total));
    });
    return fold_lanes(SumFold{}, roots);
  }

  // The usual step is the one whose fourth root is the mean, which outliers hardly move.
  void join_runs(const Context& context) {
    Temporaries temporaries(context);
    auto* a_roots = temporaries.take<float>(2 * pieces_);
    float* b_roots = a_roots + pieces_;
    for_each_span(context, size_k_, piece_k, runs_ + 8, [&](Span steps) {
      a_roots[steps.first / piece_k] = add_runs({0, a_.runs()}, steps);
      b_roots[steps.first / piece_k] = b_.runs() > 0 ? add_runs({a_.runs(), b_.runs()}, steps) : 0;
    });
    const auto scale = [&](const float* roots) {
      const float root = std::accumulate(roots, roots + pieces_, 0.F) / static_cast<float>(size_k_);
      const float usual = root * root * root * root;
      return usual > 1e-30F ? 1 / usual : 0;
    };
    scales_ = {scale(a_roots), scale(b_roots)};
  }

  LineSample a_, b_;
  Index size_k_, runs_, pieces_, stride_;
  float* squares_;  // Each run has a row of them.
  Pair<float> scales_{};
};

}  // namespace imbrex::tile::cpu
