// The `gemm` schedule, which hands a product to the fastest driver that suits it.
#pragma once

#include "imbrex/tile/cpu/gemm/few_rows.h"
#include "imbrex/tile/cpu/gemm/weight_gemm.h"

namespace imbrex::tile::cpu {

// The epilogue may be null, and may write the product's memory.
inline void gemm(const Context& context, const TileFunction* function, const GemmWork& work) {
  const Epilogue epilogue(function, work.result, work.update);
  if (few_rows_gemm(context, epilogue, work) || multiply_by_weight(context, epilogue, work)) return;
  complete_input(context);
  if (work.quantized_b == nullptr && multiply_narrow(context, epilogue, work)) return;
  float_gemm(context, epilogue, work);
}

}  // namespace imbrex::tile::cpu
