// AVX-512's tile sizes: 32 registers of 16 floats.
#pragma once

namespace imbrex::tile::cpu::isa {

constexpr int micro_rows = 6, micro_vectors = 4;  // 24 accumulators, 4 of B and 1 of A
constexpr int micro_unroll = 2;                   // 25 to 50 cycles, in which the prefetcher fetches one line
constexpr int int8_rows = 8, int8_vectors = 3;
constexpr int usual_l2_bytes = 1 << 20;
constexpr int gemm_k = 384;

}  // namespace imbrex::tile::cpu::isa
