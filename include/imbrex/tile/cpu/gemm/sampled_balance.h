// Evens out the two operands of an int8 product along K, as balance.h does for int16, from a sample of their lines.
//
// The factors change no product, so an estimate costs only accuracy, and spares a pass over memory. Each line has a
// scale of its own, so it counts as if its norm were one: otherwise one huge token would set the factors for all.
#pragma once

#include "imbrex/tile/cpu/gemm/line_sample.h"
#include "imbrex/tile/cpu/gemm/pack_int8.h"
#include "imbrex/tile/cpu/gemm/step_norms.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

// Returns what both operands' steps from `first_step` on are multiplied by before the Hadamard transform. The signs are
// fixed and irregular, so that the transform does not gather a smooth line into one output.
inline Floats rotation_factors(Index first_step) {
  Bits mixed = (Bits::lane_numbers() + static_cast<std::uint32_t>(first_step + 1)) * 0x9e3779b1U;
  mixed = (mixed ^ (mixed >> 15)) * 0x85ebca6bU;
  return from_bits((mixed & 0x80000000U) | to_bits(Floats(1 / hadamard_gain)));
}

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
    Floats factor;  // It multiplies A.
    Floats a_squares, b_squares;
  };

  // `balance(at)` describes the steps at a cursor.
  template <class Balance>
  void fill(const Context& context, Balance balance) const {
    constexpr Index cost = 12;  // A step takes several roots and divisions.
    for (Index array = 0; array < 4; ++array) std::fill_n(memory_ + array * stride_ + size_k_, stride_ - size_k_, 0.F);
    for_each_span(context, size_k_, 16 * line_floats, cost, [&](Span steps) {
      for_each_cursor(steps.first, steps.end(), [&](auto at) {
        const auto [factor, a_squares, b_squares] = balance(at);
        const Floats sign = rotation_factors(at.column);
        at.store(memory_, sign * factor);
        at.store(memory_ + stride_, sign / factor);
        at.store(memory_ + 2 * stride_, b_squares / (factor * factor));
        at.store(memory_ + 3 * stride_, a_squares * (factor * factor));
      });
    });
  }

 private:
  float* memory_;
  Index size_k_, stride_;
};

// A step that the sample found empty need not be so in the other lines, so balancing takes none to be far below the
// usual. The guard has to see what was found: a huge value that meets zeros adds error, and no signal.
inline Floats norm_to_balance(Floats squares) { return sqrt(squares + 0.1F); }

// Equal norms make the error least.
inline void balance_by_sample(const Context& context, Pair<Operand> operands, Index size_k,
                              const Int8Factors& factors) {
  Temporaries temporaries(context);
  const SampledSquares sample(context, temporaries, operands, size_k);
  factors.fill(context, [&](auto at) {
    const Floats a_squares = sample.of_a(at), b_squares = sample.of_b(at);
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
  factors.fill(context, [&](auto at) {
    const Floats norm = max(at.load(norms), 1e-15F);  // A step of zeros silences the other operand's.
    return Int8Factors::Steps{is_a ? 1.F / norm : norm, 1.F, 1.F};
  });
  return true;
}

}  // namespace imbrex::tile::cpu
