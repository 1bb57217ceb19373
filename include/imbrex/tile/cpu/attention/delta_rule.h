// The gated delta rule, token by token. With S the state, of keys by values:
//
//   residual = v - decay k^T S,   S = decay S + k (beta residual)^T,   out = q^T S
//
// The columns of a state do not mix, so a task keeps a strip of them in L1 for a whole sequence. The backward pass is
// three more such scans, two of them on the transposed state, and so needs no stored states and no sums across lanes.
#pragma once

#include <array>

#include "imbrex/tile/cpu/cursor.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/work.h"

namespace imbrex::tile::cpu {

// Some columns of one head's state, and of the vectors that lie along them.
class StateStrip {
 public:
  static constexpr Index columns = Index{2} * width;

  struct Row {
    Floats low = 0.F, high = 0.F;

    friend Row operator*(Row x, float factor) { return {x.low * factor, x.high * factor}; }
    friend Row operator+(Row a, Row b) { return {a.low + b.low, a.high + b.high}; }
  };

  struct Outer {  // an outer product
    const float* down;
    Row across;
  };

  StateStrip(float* memory, Index rows, Span part) : memory_(memory), rows_(rows), part_(part) {}

  Row read(const float* vector) const {
    if (part_.count == columns) return {load(vector + part_.first), load(vector + part_.first + width)};
    float padded[columns] = {};
    std::copy_n(vector + part_.first, part_.count, padded);
    return {load(padded), load(padded + width)};
  }

  void write(float* vector, Row x) const {
    float padded[columns];
    float* to = part_.count == columns ? vector + part_.first : padded;
    store(to, x.low);
    store(to + width, x.high);
    if (to == padded) std::copy_n(padded, part_.count, vector + part_.first);
  }

  // An absent state is zero.
  void set(Matrix<const float> state) const {
    std::fill_n(memory_, rows_ * columns, 0.F);
    for (Index i = 0; state.data != nullptr && i < rows_; ++i) {
      for (Index j = 0; j < part_.count; ++j) memory_[i * columns + j] = *state.at(i, part_.first + j);
    }
  }

  void get(Matrix<float> state) const {
    for (Index i = 0; i < rows_; ++i) std::copy_n(memory_ + i * columns, part_.count, state.at(i, part_.first));
  }

  // S = decay S + the outer products. Returns x^T S for each x of `readers`.
  template <std::size_t Updates, std::size_t Reads>
  IMBREX_FLATTEN std::array<Row, Reads> step(float decay, const std::array<Outer, Updates> updates,
                                             const std::array<const float*, Reads> readers) const {
    const auto add = [](Row& sum, Floats factor, Row x) {
      sum = {fma(factor, x.low, sum.low), fma(factor, x.high, sum.high)};
    };
    std::array<Row, Reads> results;
    float* at = memory_;
    for (Index i = 0, rows = rows_; i < rows; ++i, at += columns) {
      Row row = Row{load(at), load(at + width)} * decay;
      unrolled<Updates>([&](auto j) { add(row, updates[j].down[i], updates[j].across); });
      store(at, row.low);
      store(at + width, row.high);
      unrolled<Reads>([&](auto j) { add(results[j], readers[j][i], row); });
    }
    return results;
  }

 private:
  float* memory_;
  Index rows_;
  Span part_;
};

// One head of one sequence.
class DeltaRuleHead {
 public:
  DeltaRuleHead(const DeltaRuleWork& work, Index number)
      : work_(work), number_(number), first_(number / work.heads * work.length * work.heads + number % work.heads) {}

  void forward(const StateStrip& strip) const {
    strip.set(state(work_.initial_state));
    auto recalled = strip.step<0, 1>(1, {}, {keys(work_.key, 0)})[0];
    for (Index t = 0; t < work_.length; ++t) {
      const auto residual = strip.read(values(work_.value, t)) + recalled * -decay(t);
      const auto [out, next] = strip.step<1, 2>(decay(t), {{{keys(work_.key, t), residual * beta(t)}}},
                                                {keys(work_.query, t), keys(work_.key, after(t))});
      strip.write(values(work_.residual, t), residual);
      strip.write(values(work_.out, t), out);
      recalled = next;
    }
    strip.get(state(work_.final_state));
  }

  // The state's gradient runs backwards. A token's recall takes k (beta ddelta)^T from it, at the step after.
  void gradient_of_delta(const StateStrip& strip) const {
    strip.set(state(work_.dfinal_state));
    StateStrip::Outer recall{keys(work_.key, 0), {}};
    float carried = 1;
    for (Index t = work_.length - 1; t >= 0; --t) {
      const StateStrip::Outer output{keys(work_.query, t), strip.read(values(work_.dout, t))};
      const auto ddelta = strip.step<2, 1>(carried, {recall, output}, {keys(work_.key, t)})[0];
      strip.write(values(work_.ddelta, t), ddelta);
      carried = decay(t);
      recall = {keys(work_.key, t), ddelta * (-beta(t) * carried)};
    }
    strip.step<1, 0>(carried, {recall}, {});
    strip.get(state(work_.dinitial_state));
  }

  // A key has a gradient as it writes, from the state's gradient, and as it recalls, from the state.
  void gradients_of_query_and_key(const StateStrip& strip) const {
    strip.set(state(work_.dfinal_state).transposed());
    StateStrip::Outer recall{values(work_.ddelta, 0), {}};
    float carried = 1;
    for (Index t = work_.length - 1; t >= 0; --t) {
      const StateStrip::Outer output{values(work_.dout, t), strip.read(keys(work_.query, t))};
      const auto as_it_writes = strip.step<2, 1>(carried, {recall, output}, {values(work_.residual, t)})[0];
      strip.write(keys(work_.dkey, t), as_it_writes * beta(t));
      carried = decay(t);
      recall = {values(work_.ddelta, t), strip.read(keys(work_.key, t)) * (-beta(t) * carried)};
    }

    strip.set(state(work_.initial_state).transposed());
    auto as_it_recalls = strip.step<0, 1>(1, {}, {values(work_.ddelta, 0)})[0];
    for (Index t = 0; t < work_.length; ++t) {
      strip.write(keys(work_.dkey, t), strip.read(keys(work_.dkey, t)) + as_it_recalls * (-beta(t) * decay(t)));
      const StateStrip::Outer update{values(work_.residual, t), strip.read(keys(work_.key, t)) * beta(t)};
      const auto [dquery, next] =
          strip.step<1, 2>(decay(t), {update}, {values(work_.dout, t), values(work_.ddelta, after(t))});
      strip.write(keys(work_.dquery, t), dquery);
      as_it_recalls = next;
    }
  }

 private:
  Index token(Index t) const { return first_ + t * work_.heads; }
  Index after(Index t) const { return std::min(t + 1, work_.length - 1); }
  float decay(Index t) const { return work_.decay[token(t)]; }
  float beta(Index t) const { return work_.beta[token(t)]; }

  template <class T>
  T* keys(T* all, Index t) const {
    return all + token(t) * work_.key_size;
  }

  template <class T>
  T* values(T* all, Index t) const {
    return all + token(t) * work_.value_size;
  }

  template <class T>
  Matrix<T> state(T* all) const {
    if (all == nullptr) return {};
    return {all + number_ * work_.key_size * work_.value_size, work_.value_size, 1};
  }

  const DeltaRuleWork& work_;
  Index number_, first_;
};

inline void scan_strips(const Context& context, const DeltaRuleWork& work, Index rows, Index columns,
                        void (DeltaRuleHead::*scan)(const StateStrip&) const) {
  const Index strips = ceil_div(columns, StateStrip::columns), tasks = work.batch * work.heads * strips;
  const int workers = workers_for(context, tasks, tasks * work.length * rows);
  Temporaries temporaries(context);
  const WorkerScratch scratch(temporaries, workers, rows * StateStrip::columns);
  for_each_task(context, tasks, workers, [&](Index task, int worker) {
    const Index first = task % strips * StateStrip::columns;
    const StateStrip strip(scratch[worker], rows, {first, std::min(StateStrip::columns, columns - first)});
    (DeltaRuleHead(work, task / strips).*scan)(strip);
  });
}

inline void delta_rule(const Context& context, const DeltaRuleWork& work) {
  scan_strips(context, work, work.key_size, work.value_size, &DeltaRuleHead::forward);
}

inline void delta_rule_backward(const Context& context, const DeltaRuleWork& work) {
  scan_strips(context, work, work.key_size, work.value_size, &DeltaRuleHead::gradient_of_delta);
  scan_strips(context, work, work.value_size, work.key_size, &DeltaRuleHead::gradients_of_query_and_key);
}

}  // namespace imbrex::tile::cpu
