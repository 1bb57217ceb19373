// The instructions of one warp, on fixed data. Each probe returns what its thread got.
#pragma once

#include "imbrex/tile/cuda/hopper/boxes.cuh"

namespace imbrex::tile::cuda::probes {

constexpr unsigned matrix_rows = 128, matrix_bytes = matrix_rows * panel_bytes;

// A kernel's argument.
struct Memory {
  Boxes source_boxes, target_boxes;  // of 64 rows, in those matrices less their last 8 rows and columns
  Words<4>*source, *target;          // matrices of bfloat16, of 64 columns
  Words<4>* results;
};

// Small whole numbers, whose products and sums are exact.
IMBREX_DEVICE float number(unsigned salt) { return static_cast<float>((thread_number() * 37 + salt * 11) % 17) - 8; }

template <class T, int Count>
IMBREX_DEVICE Words<Count> fragment(unsigned salt) {
  Words<Count> words{};
  for (std::uint32_t& word : words.at) {
    if constexpr (std::is_same_v<T, Tf32>) {
      ++salt;
      word = to_bits(number(salt)) + (salt % 2 == 0 ? 0x1fff : 0);  // bits that the instruction should ignore
    } else {
      salt += 2;
      word = narrow(T{}, {number(salt), number(salt + 1)});
    }
  }
  return words;
}

// Whole sums, mixed so that the place of each counts.
IMBREX_DEVICE Words<4> digest(const Accumulator* sums, int tiles) {
  Words<4> words{};
  IMBREX_UNROLL
  for (int i = 0; i < 4 * tiles; ++i)
    words.at[i % 4] = words.at[i % 4] * 8191 + static_cast<int>(sums[i / 4].at[i % 4]);
  return words;
}

template <class T, int Registers, int Architecture>
struct Multiply : KernelLimits<warp_width, Architecture> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    Accumulator c{{number(40), number(41), number(42), number(43)}};
    mma(T{}, c, fragment<T, 2 * Registers>(0), fragment<T, Registers>(20));
    return digest(&c, 1);
  }
};

template <bool TransposedA, bool TransposedB>
struct MultiplyInQuadpairs : KernelLimits<warp_width, volta, volta> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    Accumulator c[2] = {{{number(40), number(41), number(42), number(43)}}};
    quadpair_mma<TransposedA, TransposedB>(c, fragment<Float16, 2>(0), fragment<Float16, 2>(20));
    return digest(c, 2);
  }
};

IMBREX_DEVICE Words<4>* shared_chunk(unsigned number) {
  return reinterpret_cast<Words<4>*>(shared_memory()) + number % warp_width;
}

template <bool Transposed>
struct LoadMatrices : KernelLimits<warp_width, turing> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    write(shared_chunk(lane_number()), read(memory.source + lane_number()));
    sync_block();
    return load_matrices<Transposed>(shared_chunk(lane_number() * 5));
  }
};

struct CopyAsync : KernelLimits<warp_width, ampere> {
  IMBREX_DEVICE static Words<4> result(const Memory& memory) {
    copy_async(shared_chunk(lane_number()), memory.source + lane_number(), static_cast<int>(lane_number() % 9 * 2));
    commit_copies();
    commit_copies();
    wait_for_copies<1>();
    sync_block();
    return read(shared_chunk(lane_number() + 1));
  }
};

struct Exchange : KernelLimits<warp_width> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    return {{to_bits(shuffle_xor(number(0), 1)), to_bits(shuffle_xor(number(1), 16)), ballot(number(2) > 0),
             shuffle(lane_number(), lane_number() * 7 % warp_width)}};
  }
};

// Ties, and numbers on either side of them.
IMBREX_DEVICE float awkward() { return from_bits(0x3f800000U + lane_number() / 2 * 0x1000U + lane_number() % 2); }

struct Convert : KernelLimits<warp_width> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    const Float16 half{static_cast<std::uint16_t>(lane_number() * 991)};
    return {{narrow(BFloat16{}, {awkward(), -awkward()}), narrow(Float16{}, {awkward(), awkward() * 1e-6F}),
             to_bits(widen(half)), 0}};
  }
};

// Its last bits are the hardware's own.
struct Exponential : KernelLimits<warp_width> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    const auto rounded = [](float x) { return (to_bits(fast_exp2(x)) + 0x800U) >> 12; };
    return {{rounded(number(0)), rounded(number(1) * 0.3F), rounded(-infinity), rounded(-140.F)}};
  }
};

struct RoundToTf32 : KernelLimits<warp_width, ampere> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    return {{round_to_tf32(awkward()) >> 13, round_to_tf32(-awkward()) >> 13, 0, 0}};
  }
};

struct ConvertToBytes : KernelLimits<warp_width, hopper, hopper> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    const Pair<float> pair{number(0) * 68, number(1) * 0.0013F};
    return {{narrow(E4M3{}, pair), narrow(E5M2{}, pair), narrow(E5M2{}, {pair.first * 128, pair.second / 128}), 0}};
  }
};

}  // namespace imbrex::tile::cuda::probes
