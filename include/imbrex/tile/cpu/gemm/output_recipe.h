// Prepares an output layer's weight for rounding to bytes.
//
// A language model's last hidden state has a few huge features, which meet nearly the same weight for every word. They
// shift all the logits alike, which softmax cancels, but they would multiply the rounding errors too. So each step of K
// loses its mean over the words, and is scaled to the size of the others. The input is scaled the other way, and its
// product with the means is added in float.
#pragma once

#include "imbrex/tile/cpu/gemm/byte_blocks.h"
#include "imbrex/tile/cpu/tasks.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

class OutputRecipe {
 public:
  static bool suits(Index outputs, Index size_k) { return outputs >= 8 * std::max(size_k, samples); }

  // `steps` is K, padded to whole blocks.
  static Index bytes(Index steps) { return 3 * steps * Index{sizeof(float)}; }
  OutputRecipe(float* memory, Index steps)
      : centre_(memory), sizes_(memory + steps), factors_(memory + 2 * steps), steps_(steps) {}

  // Takes the means and the sizes from a sample of B's columns.
  void choose(const Context& context, AnyMatrix b, Index size_k, Index outputs) const {
    b.column_stride *= outputs / samples;
    for_each_span(context, steps_, byte_block, 2 * samples, [&](Span block) {
      measure(b.from(block.first, 0).transposed(), {block.first, std::min(byte_block, size_k - block.first)});
    });
    Floats total = 0.F;
    for (Index k = 0; k < steps_; k += width) total = total + load(sizes_ + k);
    const float usual = fold_lanes(SumFold{}, total) / static_cast<float>(size_k);
    for (Index k = 0; k < steps_; k += width) {
      // A step may have large values outside the sample, so none is magnified more than 16 times.
      const Floats size = usual > 0 ? max(load(sizes_ + k) / usual, 1.F / 16) : Floats(1.F);
      store(sizes_ + k, size);
      store(factors_ + k, 1.F / size);
    }
  }

  StepMap weight_map() const { return {centre_, factors_}; }

  // Scales one row of the input, and returns what all its results must gain.
  float scale_input(const float* row, float* scaled) const {
    Floats shift = 0.F;
    for (Index k = 0; k < steps_; k += width) {
      shift = fma(load(row + k), load(centre_ + k), shift);
      store(scaled + k, load(row + k) * load(sizes_ + k));
    }
    return fold_lanes(SumFold{}, shift);
  }

 private:
  static constexpr Index samples = 256;

  // A row of `words` has one block of one sample. A size is the mean distance from the centre.
  void measure(AnyMatrix words, Span steps) const {
    alignas(64) float values[samples * byte_block] = {};
    stage(words, samples, steps.count, values, byte_block);
    for (Index k = 0; k < byte_block; k += width) {
      Floats centre = 0.F, size = 0.F;
      for (Index i = 0; i < samples; ++i) centre = fma(load(values + i * byte_block + k), 1.F / samples, centre);
      for (Index i = 0; i < samples; ++i)
        size = fma(abs(load(values + i * byte_block + k) - centre), 1.F / samples, size);
      store(centre_ + steps.first + k, centre);
      store(sizes_ + steps.first + k, size);
    }
  }

  float *centre_, *sizes_, *factors_;
  Index steps_;
};

}  // namespace imbrex::tile::cpu
