// Chooses the narrowest format that a product is allowed and that pays, and falls back to wider ones.
#pragma once

#include "imbrex/tile/cpu/gemm/guard.h"
#include "imbrex/tile/cpu/gemm/micro_kernels.h"

namespace imbrex::tile::cpu {

constexpr Index fewest_narrow_steps = 64;

// Packing an element costs what some dozens of its products save. Batches are attention's products, whose small
// probabilities would all round to zero.
inline bool packing_pays(const Shape& shape, Index size_k, Index products_per_element) {
  const Index rows = shape.rows(), columns = shape.columns();
  return shape.batch() == 1 && size_k >= fewest_narrow_steps &&
         rows * columns >= products_per_element * (rows + columns);
}

// Returns the int8 micro-kernel if a product of these sizes would use it, given the permission. Otherwise null.
inline const MicroKernel* int8_kernel_for(const Context& context, const Shape& shape, Index size_k) {
  const bool is_forced = context.forces_int8 && shape.batch() == 1 && size_k > 0;
  return is_forced || packing_pays(shape, size_k, 40) ? int8_micro_kernel(context) : nullptr;
}

// A tile::PackedOperand holds the product's factors, and then the operand.
inline Index factor_bytes(Index size_k) { return Int8Factors::floats(size_k) * Index{sizeof(float)}; }

inline Index packed_bytes(const Context& context, const Shape& shape, Index size_k, bool of_a) {
  const MicroKernel* kernel = int8_kernel_for(context, shape, size_k);
  if (kernel == nullptr) return 0;
  const PackedLayout layout(*kernel, of_a ? kernel->a : kernel->b, of_a ? shape.rows() : shape.columns(), size_k);
  return factor_bytes(size_k) + layout.bytes();
}

// Fills the one that `work` keeps, ahead of the product. Its other operand and its result need not exist yet.
// It stays unfilled if its steps cannot be given one norm, or if the guard flags any block: the source will be gone, so
// no block can be computed in float. The guard takes the other operand's steps to be of one size.
inline void pack_ahead(const Context& context, const GemmWork& work) {
  const MicroKernel& kernel = *int8_kernel_for(context, work.result.shape, work.size_k);
  const bool is_a = work.packed_a != nullptr;
  PackedOperand& kept = is_a ? *work.packed_a : *work.packed_b;
  const Operand source = is_a ? operands_of(work).first : operands_of(work).second;
  const Int8Factors factors(static_cast<float*>(kept.data), work.size_k);
  if (!equalise(context, source, is_a, work.size_k, factors)) return;
  Temporaries temporaries(context);
  const PackedLayout layout(kernel, is_a ? kernel.a : kernel.b, source.lines, work.size_k);
  const PackedMatrix packed =
      packed_matrix(temporaries, layout, source, work.size_k, is_a ? factors.of_a() : factors.of_b(), false,
                    static_cast<char*>(kept.data) + factor_bytes(work.size_k));
  char* unused = packed.at(round_up(source.lines, packed.panel_lines), 0);  // so that every byte is defined
  std::fill(unused, packed.data + layout.bytes(), 0);
  pack_operands(context, {&layout.packing, &packed});
  guard_int8(context, packed);
  kept.is_filled = !packed.has_flags();
}

class NarrowGemm {
 public:
  NarrowGemm(const Context& context, const Epilogue& epilogue, const GemmWork& work)
      : context_(context), epilogue_(epilogue), work_(work), operands_(operands_of(work)), temporaries_(context) {}

  void in_bfloat16(const MicroKernel& kernel) {
    const PackedMatrix a = packed(kernel, true, {}), b = packed(kernel, false, {});
    pack_operands(context_, {&kernel.a, &a}, {&kernel.b, &b});
    PackedGemm(context_, epilogue_, work_, kernel, a, b).run();
  }

  // These return the share that was done in float. If that is all, nothing has been done.
  double in_int16(const MicroKernel& kernel) {
    const Balance balance(context_, temporaries_, operands_, work_.size_k);
    if (!balance.is_usable()) return 1;
    const PackedMatrix a = packed(kernel, true, balance.of_a()), b = packed(kernel, false, balance.of_b());
    pack_operands(context_, {&kernel.a, &a}, {&kernel.b, &b});
    guard_int16(context_, a, b);
    guard_int16(context_, b, a);
    return multiply_unless_flagged(kernel, a, b, 0.2);  // a flagged tile costs three others
  }

  // At most one operand has been packed ahead. It brings the factors, and has passed the guard. Its source is gone, so
  // nothing can be done in float.
  double in_int8(const MicroKernel& kernel) {
    const PackedOperand* kept = work_.packed_a != nullptr ? work_.packed_a : work_.packed_b;
    const Index size_k = work_.size_k;
    const Int8Factors factors(
        kept != nullptr ? static_cast<float*>(kept->data) : temporaries_.take<float>(Int8Factors::floats(size_k)),
        size_k);
    Operand& source_b = operands_.second;
    if (kept == nullptr && work_.bias_gradient == nullptr && StoredWeight::can_read(work_))
      source_b.centre = centre_of(context_, temporaries_, StoredWeight(work_));
    if (kept == nullptr) balance_by_sample(context_, operands_, size_k, factors);
    Scaling of_a = factors.of_a();
    if (!source_b.has_adjacent_lines()) of_a.sum_weights = source_b.centre;
    const PackedMatrix a = packed(kernel, true, of_a, work_.packed_a);
    const PackedMatrix b = packed(kernel, false, factors.of_b(), work_.packed_b);
    pack_operands(context_, {work_.packed_a == nullptr ? &kernel.a : nullptr, &a},
                  {work_.packed_b == nullptr ? &kernel.b : nullptr, &b});
    if (kept == nullptr) {
      guard_int8(context_, a);
      const auto flag = [&](Index token) { std::fill_n(&a.flag(token, 0), a.blocks, 1); };
      if (work_.is_forward) for_each_outlying_token(context_, a, flag);
      guard_int8(context_, b);
    }
    // A flagged tile costs six others, and int16 two and more packing.
    return multiply_unless_flagged(kernel, a, b, 0.2);
  }

 private:
  PackedMatrix packed(const MicroKernel& kernel, bool of_a, Scaling scaling, const PackedOperand* kept = nullptr) {
    const Operand source = of_a ? operands_.first : operands_.second;
    const bool sums =
        work_.bias_gradient != nullptr ? work_.sums_b != of_a : of_a && operands_.second.centre != nullptr;
    return packed_matrix(temporaries_, {kernel, of_a ? kernel.a : kernel.b, source.lines, work_.size_k}, source,
                         work_.size_k, scaling, sums,
                         kept != nullptr ? static_cast<char*>(kept->data) + factor_bytes(work_.size_k) : nullptr);
  }

  double multiply_unless_flagged(const MicroKernel& kernel, const PackedMatrix& a, const PackedMatrix& b,
                                 double most_in_float) const {
    const double in_float = share_in_float(a, b);
    if (in_float > most_in_float) return 1;
    PackedGemm(context_, epilogue_, work_, kernel, a, b).run();
    return in_float;
  }

  const Context& context_;
  const Epilogue& epilogue_;
  const GemmWork& work_;
  Pair<Operand> operands_;
  Temporaries temporaries_;
};

inline void count_product(const Context& context, const GemmWork& work, double guarded_share, bool is_int8) {
  if (context.counts == nullptr) return;
  const Index all = work.result.shape.elements() * work.size_k;
  const Index guarded = std::llround(guarded_share * static_cast<double>(all));
  context.counts->guarded += guarded;
  context.counts->narrow += all - guarded;
  if (is_int8) context.counts->int8 += all - guarded;
}

// Returns whether it computed the product.
inline bool multiply_narrow(const Context& context, const Epilogue& epilogue, const GemmWork& work) {
  const Shape& shape = work.result.shape;
  const bool may_use_int8 = work.formats.first == NumberFormat::int8;
  const MicroKernel* int8 = may_use_int8 ? int8_kernel_for(context, shape, work.size_k) : nullptr;
  if (int8 != nullptr) {
    const double in_float = NarrowGemm(context, epilogue, work).in_int8(*int8);
    count_product(context, work, in_float, true);
    if (in_float < 1) return true;
  }

  const auto has_adjacent_elements = [](const View& view) {
    return view.row_stride() == 1 || view.column_stride() == 1;
  };
  if (!packing_pays(shape, work.size_k, 90) || !has_adjacent_elements(work.a) || !has_adjacent_elements(work.b))
    return false;
  if (work.a.format == Format::bfloat16 && work.b.format == Format::bfloat16) {
    if (const MicroKernel* kernel = micro_kernel_for<NumberFormat::bfloat16>(context)) {
      NarrowGemm(context, epilogue, work).in_bfloat16(*kernel);
      return true;
    }
  }
  if (context.precision == Precision::highest) return false;
  const MicroKernel* int16 = micro_kernel_for<NumberFormat::int16>(context);
  if (int16 == nullptr) return false;
  const double in_float = NarrowGemm(context, epilogue, work).in_int16(*int16);
  if (int8 == nullptr) count_product(context, work, in_float, false);
  return in_float < 1;
}

}  // namespace imbrex::tile::cpu
