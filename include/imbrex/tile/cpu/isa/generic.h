// Any processor: whatever the compiler makes of four floats, assuming 16 registers and no fused multiply-add.
#pragma once

#include "imbrex/tile/cpu/isa/plain_arithmetic.h"

namespace imbrex::tile::cpu::isa {

constexpr int micro_rows = 6, micro_vectors = 2;  // 12 accumulators, 2 of B, 1 of A and 1 product
constexpr int micro_unroll = 4;
constexpr int int8_rows = 2, int8_vectors = 2;
constexpr int usual_l2_bytes = 256 << 10;
constexpr int gemm_k = 256;

using FewRowsAtoms = List<>;
using Int8Atoms = List<>;
using ExactQuadAtoms = List<>;
using Int16Atoms = List<>;
using BFloat16Atoms = List<>;

}  // namespace imbrex::tile::cpu::isa
