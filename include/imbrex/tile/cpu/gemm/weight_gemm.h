// Multiplies by a layer's weight in a narrow format, and keeps the packed weight if the context has a cache.
//
// A packed weight is a function of the weight's values alone, and its checksum is compared before it is used. So a
// result has the same bits whether the weight was kept or not, and whatever came before.
#pragma once

#include "imbrex/tile/cpu/gemm/float_gemm.h"
#include "imbrex/tile/cpu/gemm/narrow.h"
#include "imbrex/tile/cpu/gemm/rounded_input.h"
#include "imbrex/tile/cpu/shared_input_work.h"

namespace imbrex::tile::cpu {

// Returns the narrowest micro-kernel that the product is allowed and that pays, or null. The answer must not depend on
// whether the weight is kept, since the bits would.
inline const MicroKernel* kernel_for_weight(const Context& context, const GemmWork& work) {
  const Shape& shape = work.result.shape;
  if (!work.b_is_weight || work.size_k < fewest_narrow_steps || work.a.column_stride() != 1 ||
      !StoredWeight::can_read(work)) {
    return nullptr;
  }
  if (work.formats.first == NumberFormat::int8) {
    if (const MicroKernel* int8 = int8_kernel_for(context, shape, work.size_k)) return int8;
  }
  const bool may_round = context.precision != Precision::highest;
  if (work.a.format == Format::bfloat16 && work.quantized_b == nullptr && packing_pays(shape, work.size_k, 40) &&
      (work.b.format == Format::bfloat16 || may_round)) {
    if (const MicroKernel* bfloat16 = micro_kernel_for<NumberFormat::bfloat16>(context)) return bfloat16;
  }
  return may_round && packing_pays(shape, work.size_k, 64) ? micro_kernel_for<NumberFormat::int16>(context) : nullptr;
}

class WeightGemm {
 public:
  WeightGemm(const Context& context, const Epilogue& epilogue, const GemmWork& work, const MicroKernel& kernel,
             RoundedInput& input)
      : context_(context),
        epilogue_(epilogue),
        work_(work),
        kernel_(kernel),
        input_(input),
        weight_(work),
        source_(weight_.bytes()) {}

  // Returns whether it computed the product. If not, the operands do not suit the format.
  bool run() {
    if (context_.weight_cache == nullptr || !source_) return pack_and_multiply(/*keeps=*/false);
    WeightCache::Found found = context_.weight_cache->find(weight_.key(kernel_.format), source_->fingerprint());
    if (found.has_checksum) checksum_ = found.checksum;
    if (!found.packed) return pack_and_multiply(found.is_worth_keeping);
    PackedWeight kept(weight_, kernel_, found.packed.get());
    // A product hides the time of reading the source, so it goes ahead if it can be done again and seldom has to be.
    const bool overwrites_addend = work_.bias_or_c.data == work_.result.operands[0].data;
    if (!checksum_ && kept.head().has_panels && !overwrites_addend && !kept.head().changes_quietly && suits(kept)) {
      if (multiply(kept, &*source_)) return true;
    } else if (checksum() == kept.head().checksum) {
      Temporaries temporaries(context_);
      return suits(kept) && (kept.head().has_panels || kept.pack(context_, temporaries)) && multiply(kept);
    }
    found.packed = {};  // Its memory may now be used again.
    return pack_and_multiply(/*keeps=*/true, /*changed_quietly=*/true);
  }

 private:
  Index rows() const { return work_.result.shape.rows(); }

  std::uint64_t checksum() {
    if (!checksum_) note_checksum(source_->checksum(context_));
    return *checksum_;
  }

  void note_checksum(std::uint64_t checksum) {
    checksum_ = checksum;
    context_.weight_cache->note_checksum(weight_.key(kernel_.format), checksum);
  }

  bool pack_and_multiply(bool keeps, bool changed_quietly = false) {
    Temporaries temporaries(context_);
    const RecipeChoice choice(context_, temporaries, weight_, kernel_.format);
    PackedWeight::Head head{choice.recipe, /*has_panels=*/true, changed_quietly};
    const SharedMemory kept = keeps ? reserve(head) : SharedMemory();
    void* memory = kept ? kept.get() : temporaries.take<char>(PackedWeight::bytes(weight_, kernel_, head));
    PackedWeight packed = PackedWeight::describe(weight_, kernel_, choice, head, memory);
    const bool is_packed = head.recipe.is_usable && packed.pack(context_, temporaries);
    if (!is_packed && head.has_panels) packed.head().recipe.is_usable = false;
    if (kept) {
      checksum_.reset();  // It must be that of the values which were packed.
      packed.head().checksum = checksum();
      context_.weight_cache->publish(weight_.key(kernel_.format), kept);
    }
    return is_packed && suits(packed) && multiply(packed);
  }

  // A quantised weight whose panels find no room still keeps its recipe, which takes about as long to choose.
  SharedMemory reserve(PackedWeight::Head& head) const {
    const auto room = [&] {
      return context_.weight_cache->reserve(weight_.key(kernel_.format), PackedWeight::bytes(weight_, kernel_, head),
                                            /*is_larger_than_source=*/weight_.is_quantized() && head.has_panels);
    };
    if (SharedMemory memory = room(); memory || !weight_.is_quantized()) return memory;
    head.has_panels = false;
    return room();
  }

  // Rounds the input, and says whether the two operands suit each other well enough.
  bool suits(const PackedWeight& packed) const {
    if (!packed.recipe().is_usable) return false;
    input_.round_for(context_, packed, /*centre_runs_along_k=*/weight_.rows_are_lines());
    return input_.exact_rows().count <= rows() / 5 && (!input_.has_weak_steps() || columns_keep_their_signal(packed));
  }

  // A column's error follows its line's size times the input's. Its signal follows the sizes of the steps that meet.
  bool columns_keep_their_signal(const PackedWeight& packed) const {
    Temporaries temporaries(context_);
    auto* input_sizes = temporaries.take<float>(work_.size_k);
    for_each_cursor(0, work_.size_k, [&](auto at) {
      const Floats size = packed.step_sizes() != nullptr ? at.load(packed.step_sizes()) : 1.F;
      at.store(input_sizes, where(size > 0.F, sqrt(at.load(input_.step_squares())) / size, 0.F));
    });
    const WeightSurvey survey(temporaries, weight_, packed.centre());
    survey.measure(context_, input_sizes);
    const float least = input_.rounded_mean() / (most_growth * most_growth);
    const Indices exact = exact_lines(packed);
    for (Index line = 0; line < weight_.lines(); ++line) {
      const bool is_weak = !(survey.lines().squares[line] >= least * packed.line_squares()[line]);
      if (is_weak && !std::binary_search(exact.begin(), exact.end(), line)) return false;
    }
    return true;
  }

  static Indices exact_lines(const PackedWeight& packed) {
    return {packed.recipe().exact_lines, packed.recipe().exact_count};
  }

  // Returns false if `unchecked` is given and has changed. The result is then wrong.
  bool multiply(const PackedWeight& packed, const CheckedBytes* unchecked = nullptr) {
    Temporaries temporaries(context_);
    const FloatParts parts{outlier_share(temporaries, packed), exact_rows(temporaries),
                           exact_columns(temporaries, packed)};
    const PackedMatrix b = packed.matrix();
    const std::uint64_t checksum =
        PackedGemm(context_, epilogue_, work_, kernel_, input_.packed(), b, &parts).run(unchecked);
    if (unchecked != nullptr) note_checksum(checksum);
    if (unchecked != nullptr && checksum != packed.head().checksum) return false;
    count(parts);
    return true;
  }

  LowRankUpdate outlier_share(Temporaries& temporaries, const PackedWeight& packed) const {
    const Indices steps = input_.outliers();
    if (steps.count == 0) return {};
    const Index stride = round_up(weight_.lines(), line_floats) | line_floats;
    const Matrix<float> right{temporaries.take<float>(steps.count * stride), stride, 1};
    const Index cost = (weight_.rows_are_lines() ? 2 * line_floats : 1) * steps.count;
    for_each_span(context_, weight_.lines(), 8 * line_floats, cost, [&](Span lines) {
      weight_.gather_steps(steps, lines, right);
      for (Index number = 0; packed.centre() != nullptr && number < steps.count; ++number) {
        const float* centre = packed.centre() + (weight_.rows_are_lines() ? steps.first[number] : lines.first);
        subtract_centre(right.from(number, lines.first), 1, lines.count, centre, !weight_.rows_are_lines());
      }
    });
    return {input_.outlier_values(), right, steps.count};
  }

  Matrix<const float> addend() const { return work_.bias_or_c.matrix<const float>(work_.result.shape, 0); }

  ExactLines exact_rows(Temporaries& temporaries) const {
    const Indices rows = input_.exact_rows();
    if (rows.count == 0) return {};
    const Index stride = round_up(work_.size_k, line_floats);
    const Matrix<float> a{temporaries.take<float>(rows.count * stride), stride, 1};
    const AnyMatrix all = work_.a.any_matrix(work_.result.shape, 0);
    for (Index i = 0; i < rows.count; ++i) {
      if (const PendingInput* missing = missing_input(context_)) missing->call_compute(*missing, {rows.first[i], 1}, 1);
      stage(all.from(rows.first[i], 0), 1, work_.size_k, a.at(i, 0), stride);
    }
    GemmWork thin;
    thin.b = work_.b;
    thin.quantized_b = work_.quantized_b;
    thin.transposes_quantized_b = work_.transposes_quantized_b;
    return multiply_in_float(temporaries, rows, a, thin, weight_.lines(), addend());
  }

  // Some columns of C are some rows of its transpose.
  ExactLines exact_columns(Temporaries& temporaries, const PackedWeight& packed) const {
    const Indices columns = exact_lines(packed);
    if (columns.count == 0) return {};
    complete_input(context_);
    GemmWork thin;
    thin.b = work_.a;
    std::swap(thin.b.strides[row_axis], thin.b.strides[column_axis]);
    return multiply_in_float(temporaries, columns, packed.exact_lines(), thin, rows(), addend().transposed());
  }

  // `thin` brings B, which has `length` columns. Row i of the result is row i of `a` times B, plus its row of `addend`.
  ExactLines multiply_in_float(Temporaries& temporaries, Indices numbers, Matrix<float> a, GemmWork thin, Index length,
                               Matrix<const float> addend) const {
    const Index stride = round_up(length, line_floats);
    const Matrix<float> values{temporaries.take<float>(numbers.count * stride), stride, 1};
    thin.result.shape.sizes[row_axis] = numbers.count, thin.result.shape.sizes[column_axis] = length;
    thin.size_k = work_.size_k;
    thin.a = view_of_rows(a.data, a.row_stride);
    thin.result.operands[0] = view_of_rows(values.data, stride);
    if (addend.data != nullptr) {
      for (Index i = 0; i < numbers.count; ++i) stage(addend.from(numbers.first[i], 0), 1, length, values.at(i, 0), 0);
      thin.bias_or_c = thin.result.operands[0];
    }
    float_gemm(context_, Epilogue(nullptr, thin.result), thin);
    return {numbers, values};
  }

  void count(const FloatParts& parts) const {
    const auto rest = [](Index some, Index all) { return 1 - static_cast<double>(some) / static_cast<double>(all); };
    const double narrow = rest(parts.outliers.rank, work_.size_k) * rest(parts.rows.numbers.count, rows()) *
                          rest(parts.columns.numbers.count, weight_.lines());
    if (kernel_.format != NumberFormat::bfloat16)
      count_product(context_, work_, 1 - narrow, kernel_.format == NumberFormat::int8);
  }

  const Context& context_;
  const Epilogue& epilogue_;
  const GemmWork& work_;
  const MicroKernel& kernel_;
  RoundedInput& input_;
  StoredWeight weight_;
  std::optional<CheckedBytes> source_;
  std::optional<std::uint64_t> checksum_;  // This is the source's checksum, once it is known.
};

// Returns whether it computed the product.
inline bool multiply_by_weight(const Context& context, const Epilogue& epilogue, const GemmWork& work) {
  const MicroKernel* kernel = kernel_for_weight(context, work);
  if (kernel == nullptr) return false;
  if (RoundedInput* shared = context.rounded_input; shared != nullptr && shared->is_of(*kernel, work))
    return WeightGemm(context, epilogue, work, *kernel, *shared).run();
  RoundedInput own(context, *kernel, work);
  return WeightGemm(context, epilogue, work, *kernel, own).run();
}

// Calls the work's function with a context in which products round its input only once.
inline void share_input(const Context& context, const SharedInputWork& work) {
  const MicroKernel* kernel = kernel_for_weight(context, work.product);
  if (kernel == nullptr) return work.use(work.state, context);
  RoundedInput input(context, *kernel, work.product);
  Context sharing = context;
  sharing.rounded_input = &input;
  work.use(work.state, sharing);
}

}  // namespace imbrex::tile::cpu
