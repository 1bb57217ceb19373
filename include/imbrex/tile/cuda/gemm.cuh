// The `gemm` schedule: chooses the MMA atom, aligns the operands, and cuts a long K if the result is small.
#pragma once

#include <algorithm>
#include <stdexcept>

#include "imbrex/tile/cuda/aligned.cuh"
#include "imbrex/tile/cuda/bias_gradient.cuh"
#include "imbrex/tile/cuda/blackwell/gemm_kernel.cuh"
#include "imbrex/tile/cuda/gemm_kernel.cuh"
#include "imbrex/tile/cuda/hopper/fp8.cuh"

namespace imbrex::tile::cuda {

// Adds the parts of K in order, and then finishes as the GEMM would have.
template <class Epilogue>
struct JoinPartsKernel : KernelLimits<map_threads> {
  View parts;
  SplitK split;
  Strips strips;
  Epilogue epilogue;

  IMBREX_DEVICE void operator()() const {
    strips.for_each([&](Place place) {
      const float* part = static_cast<const float*>(parts.data) + place.row * parts.row_stride() + place.column;
      Strip total = 0.F;
      for (Index i = 0, count = split.parts_at(place); i < count; ++i)
        total = total + read_floats<strip_width>(part + i * parts.strides[row_axis - 1]);
      epilogue(place, total);
    });
  }
};

template <class Epilogue>
class Gemm {
 public:
  Gemm(const Context& context, const GemmWork& work)
      : context_(context), temporaries_(context), shape_(work.result.shape), format_(format_of(work)) {
    if (format_ != Format::float16 && architecture(context) < ampere)
      throw std::runtime_error("before sm_80, imbrex multiplies only float16 matrices");
    operands_ = {prepared(work.a, shape_.rows(), work.size_k, a_is_along_),
                 prepared(transposed(work.b), shape_.columns(), work.size_k, b_is_along_),
                 work.size_k,
                 0,
                 work.bias_gradient,
                 work.sums_b};
    if (format_ != Format::float32 && work.size_k > 0) generation_ = specific_architecture(context);
    if (generation_ == 0) return;
    sum_bias_gradient(context, work);
    operands_.bias_gradient = nullptr;
  }

  void run(const Epilogue& epilogue) {
    if (generation_ == 0 || !with_tma(epilogue)) with_mma(epilogue);
  }

 private:
  // Floats that meet halves are an operator's temporaries, which stock would hold in 16 bits too.
  static Format format_of(const GemmWork& work) {
    const Format a = work.a.format, b = work.b.format;
    if (work.size_k == 0) return Format::float16;
    return a == Format::float32 ? b : b == Format::float32 || a == b ? a : Format::float32;
  }

  static View transposed(View view) {
    std::swap(view.strides[row_axis], view.strides[column_axis]);
    return view;
  }

  // `view` is lanes by K.
  View prepared(const View& view, Index lanes, Index size_k, bool& is_along) {
    is_along = view.row_stride() != 1;
    return is_along ? aligned(context_, temporaries_, view, shape_, lanes, size_k, format_)
                    : aligned(context_, temporaries_, transposed(view), shape_, size_k, lanes, format_);
  }

  // Calls multiply(epilogue) for an epilogue that keeps partial sums, as a batch, and then joins those.
  template <class Multiply>
  void in_parts(const SplitK& split, const Epilogue& epilogue, Multiply multiply) {
    const Index count = split.most_parts(), stride = round_up(shape_.columns(), strip_width);
    Work parts{shape_, {}};
    parts.shape.sizes[part_axis] = count;
    parts.operands[0] = {temporaries_.take<float>(count * shape_.rows() * stride),
                         {0, 0, 0, 0, 0, shape_.rows() * stride, stride, 1}};
    multiply(Epilogue(parts, View{}));
    const Strips strips(shape_, false);
    launch(context_, strips.grid(), JoinPartsKernel<Epilogue>{{}, parts.operands[0], split, strips, epilogue});
  }

  // False if TMA cannot address the operands.
  bool with_tma(const Epilogue& epilogue) {
    const auto plan = GemmPlan::fastest(shape_, operands_.size_k, multiprocessors(context_), generation_ == hopper,
                                        WarpEpilogue<Epilogue>::suits_tma(epilogue));
    return plan.columns() == wide_tile ? with_tiles<wide_tile>(plan, epilogue)
                                       : with_tiles<narrow_tile>(plan, epilogue);
  }

  template <unsigned Columns>
  bool with_tiles(const GemmPlan& plan, const Epilogue& epilogue) {
    const auto producer = GemmProducer<Columns>::of(operands_, {a_is_along_, b_is_along_}, shape_, plan);
    if (!producer) return false;
    const auto multiply = [&](const Epilogue& next) {
      if constexpr (Columns == wide_tile) {
        if (generation_ == blackwell) return start(BlackwellGemmKernel<Epilogue>{{}, *producer, next, format_});
      }
      start(HopperGemmKernel<HalfProduct<Columns>, Epilogue>{{}, *producer, WarpEpilogue<Epilogue>(next), {format_}});
    };
    plan.splits() ? in_parts(plan.split(), epilogue, multiply) : multiply(epilogue);
    return true;
  }

  // A block takes one part of one tile, and all tiles are cut alike.
  void with_mma(const Epilogue& epilogue) {
    constexpr Index wanted_blocks = 256, least_k = 512;
    const TileOrder order(shape_, block_side, block_side);
    const Index wanted_parts = std::min(wanted_blocks / order.per_matrix(), operands_.size_k / least_k);
    if (shape_.batch() > 1 || wanted_parts < 2) return with_atom(operands_, epilogue);

    GemmOperands cut = operands_;
    cut.part_k = round_up(ceil_div(cut.size_k, wanted_parts), stage_k);
    cut.a.strides[part_axis] = cut.part_k * (a_is_along_ ? 1 : cut.a.row_stride());
    cut.b.strides[part_axis] = cut.part_k * (b_is_along_ ? 1 : cut.b.row_stride());
    const Index count = ceil_div(cut.size_k, cut.part_k);
    Shape sums;
    sums.sizes[column_axis] = cut.sums_b ? shape_.columns() : shape_.rows();
    if (cut.bias_gradient != nullptr) cut.bias_gradient = temporaries_.take<float>(count * sums.columns());
    in_parts({order, static_cast<unsigned>(count), 1}, epilogue, [&](const Epilogue& next) { with_atom(cut, next); });
    if (cut.bias_gradient != nullptr)
      add_partial_sums(context_, cut.bias_gradient, 1, count, sums,
                       {operands_.bias_gradient, {0, 0, 0, 0, 0, 0, 0, 1}});
  }

  template <class Kernel>
  void start(const Kernel& kernel) const {
    launch(context_, kernel.grid(), kernel);
  }

  void with_atom(const GemmOperands& operands, const Epilogue& epilogue) const {
    if (format_ == Format::bfloat16) return with_lines<HalfAtom<BFloat16>>(operands, epilogue);
    if (format_ == Format::float16) {
      const int chip = architecture(context_);
      if (chip < turing) return with_lines<VoltaAtom>(operands, epilogue);
      return chip < ampere ? with_lines<TuringAtom>(operands, epilogue)
                           : with_lines<HalfAtom<Float16>>(operands, epilogue);
    }
    context_.precision != Precision::highest ? with_lines<Tf32Atom>(operands, epilogue)
                                             : with_lines<SplitAtom>(operands, epilogue);
  }

  template <class Atom>
  void with_lines(const GemmOperands& operands, const Epilogue& epilogue) const {
    constexpr Lines along = Lines::k_major, across = Lines::mn_major;
    if (a_is_along_ && b_is_along_) return start(GemmKernel<Atom, along, along, Epilogue>{{}, operands, epilogue});
    if (a_is_along_) return start(GemmKernel<Atom, along, across, Epilogue>{{}, operands, epilogue});
    if (b_is_along_) return start(GemmKernel<Atom, across, along, Epilogue>{{}, operands, epilogue});
    start(GemmKernel<Atom, across, across, Epilogue>{{}, operands, epilogue});
  }

  static constexpr int part_axis = row_axis - 1;

  const Context& context_;
  Temporaries temporaries_;
  Shape shape_;
  Format format_;
  int generation_ = 0;  // if it has a kernel of its own for this format
  bool a_is_along_ = true, b_is_along_ = true;
  GemmOperands operands_;
};

// `Epilogues` lists all that share these kernels.
template <class Epilogues, class Epilogue>
void gemm(const Context& context, const Epilogue& epilogue, const GemmWork& work) {
  const AnyEpilogue<Epilogues> chosen(epilogue, work);
  const bool in_fp8 = work.formats.first == NumberFormat::e4m3 || work.formats.first == NumberFormat::e5m2;
  if (!in_fp8 || work.size_k == 0) return Gemm<AnyEpilogue<Epilogues>>(context, work).run(chosen);
  sum_bias_gradient(context, work);
  multiply_in_fp8(context, work, chosen);
}

}  // namespace imbrex::tile::cuda
