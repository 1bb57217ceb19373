// What a CPU's own target is asked to do for linear layers that read one input of few rows, as in decoding. The
// operators fill these structs in, so this header includes no instruction set.
#pragma once

#include "imbrex/tile/cpu/low_rank_work.h"

namespace imbrex::tile {

// Computes out = A B + bias or C + update. The matrices have any strides and formats.
struct FewRowsLayer {
  Index outputs;
  AnyMatrix out;
  AnyMatrix b = {};                // This is the weight's transpose, unless the weight is quantised.
  QuantizedMatrix quantized = {};  // If it has data, it is the weight.
  AnyMatrix bias_or_c = {};        // It may be absent, or may be `out`.
  LowRankUpdate update = {};       // It is absent if its rank is zero.

  bool is_quantized() const { return quantized.data != nullptr; }
};

// The target says whether the rows are few enough.
struct FewRowsWork {
  AnyMatrix a;
  Index rows, size_k;
  const FewRowsLayer* layers;
  Index count;
  bool allows_int8;
};

}  // namespace imbrex::tile
