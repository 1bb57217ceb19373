// The records of this instruction set, and the choice among them.
#pragma once

#include <cmath>

#include "imbrex/tile/cpu/gemm/balance.h"
#include "imbrex/tile/cpu/gemm/int8_kernel.h"
#include "imbrex/tile/cpu/gemm/packed.h"
#include "imbrex/tile/cpu/gemm/pair_kernel.h"
#include "imbrex/tile/cpu/gemm/sampled_balance.h"

#if defined(__AVX512F__) && !defined(IMBREX_WIDE_SHAPES)
#define IMBREX_AMX
#include "imbrex/tile/cpu/isa/amx.h"
#elif defined(IMBREX_NEON)
#include "imbrex/tile/cpu/isa/mmla.h"
#include "imbrex/tile/cpu/isa/sdot.h"
#endif

namespace imbrex::tile::cpu {

template <class... Int16, class... BFloat16, class... Int8>
constexpr auto records_of(List<Int16...> /*units*/, List<BFloat16...> /*units*/, List<Int8...> /*units*/) {
  return std::array{
#if defined(IMBREX_AMX)
      AmxInt8::record(),
      AmxBFloat16::record(),
#elif defined(IMBREX_NEON)
      block_record<Smmla>(),
      block_record<Sdot>(),
      block_record<Bfmmla>(),
#endif
      pair_record<Int16, NumberFormat::int16>()...,
      pair_record<BFloat16, NumberFormat::bfloat16>()...,
      int8_record<Int8>()...,
      int8_record<EmulatedQuads>()};
}

// The fastest kernel of each format comes first.
inline constexpr auto micro_kernels = records_of(isa::Int16Atoms{}, isa::BFloat16Atoms{}, isa::Int8Atoms{});

// Compares a micro-kernel and its packing with plain arithmetic, on two blocks of K and more than a tile.
inline bool passes_self_test(Context context, const MicroKernel& kernel) {
  constexpr Index size_k = scale_k + 40;
  const Index rows = kernel.a.panel_lines + 1, columns = kernel.b.panel_lines + 1;
  context.threads = {};
  Temporaries temporaries(context);
  auto *a = temporaries.take<float>(rows * size_k), *b = temporaries.take<float>(size_k * columns);
  auto *c = temporaries.take<float>(rows * columns), *ones = temporaries.take<float>(2 * scale_k + line_floats);
  const auto number = [](Index seed) { return static_cast<float>(seed * seed % 251 - 125); };  // bfloat16 holds it
  for (Index i = 0; i < rows * size_k; ++i) a[i] = number(i);
  for (Index i = 0; i < size_k * columns; ++i) b[i] = number(3 * i + 1);
  std::fill_n(ones, 2 * scale_k + line_floats, 1.F);

  GemmWork work;
  work.result.shape.sizes[row_axis] = rows, work.result.shape.sizes[column_axis] = columns, work.size_k = size_k;
  const auto view = [](float* data, Index stride) {
    View dense{data};
    dense.strides[row_axis] = stride, dense.strides[column_axis] = 1;
    return dense;
  };
  work.a = view(a, size_k), work.b = view(b, columns), work.result.operands[0] = view(c, columns);
  const bool is_int8 = kernel.format == NumberFormat::int8;
  const Scaling scaling{kernel.format == NumberFormat::bfloat16 ? nullptr : ones, ones,
                        is_int8 ? 1 / hadamard_gain : 1};
  const auto packed = [&](const Packing& packing, Operand source) {
    return packed_matrix(temporaries, {kernel, packing, source.lines, size_k}, source, size_k, scaling, false);
  };
  const PackedMatrix packed_a = packed(kernel.a, operands_of(work).first);
  const PackedMatrix packed_b = packed(kernel.b, operands_of(work).second);
  pack_operands(context, {&kernel.a, &packed_a}, {&kernel.b, &packed_b});
  PackedGemm(context, Epilogue(nullptr, work.result), work, kernel, packed_a, packed_b).run();

  // Six standard deviations of rounding, for sums whose usual size is 72^2 sqrt(K).
  const float allowed = 9e4F * (is_int8 ? 0.07F : 1e-3F);
  for (Index i = 0; i < rows * columns; ++i) {
    float exact = 0;
    for (Index k = 0; k < size_k; ++k) exact += a[i / columns * size_k + k] * b[k * columns + i % columns];
    if (!(std::abs(c[i] - exact) <= allowed)) return false;
  }
  return true;
}

// The first of a format that is supported and sound, or null. Unless it is `Forced`, it must also pay.
template <NumberFormat Format, bool Forced = false>
const MicroKernel* micro_kernel_for(const Context& context) {
  static const MicroKernel* const chosen = [&]() -> const MicroKernel* {
    for (const MicroKernel& kernel : micro_kernels) {
      if (kernel.format == Format && kernel.is_supported() && (Forced || kernel.pays()) &&
          passes_self_test(context, kernel)) {
        return &kernel;
      }
    }
    return nullptr;
  }();
  return chosen;
}

inline const MicroKernel* int8_micro_kernel(const Context& context) {
  return context.forces_int8 ? micro_kernel_for<NumberFormat::int8, true>(context)
                             : micro_kernel_for<NumberFormat::int8>(context);
}

}  // namespace imbrex::tile::cpu
