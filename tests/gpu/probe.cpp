// Runs each instruction on fixed data, and prints a line of what each lane got. Built for a GPU and for the simulator.
#include <iostream>

#include "imbrex/tile/cuda/memory.cuh"

namespace imbrex::tile::cuda {
namespace {

struct Memory {
  Words<4> source[warp_width], results[warp_width];
};

// Small whole numbers, whose products and sums are exact.
IMBREX_DEVICE float number(unsigned salt) { return static_cast<float>((lane_number() * 37 + salt * 11) % 17) - 8; }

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

template <class T, int Registers, int Architecture>
struct Multiply : KernelLimits<warp_width, Architecture> {
  IMBREX_DEVICE static Words<4> result(const Memory& /*memory*/) {
    Sums c{{number(40), number(41), number(42), number(43)}};
    mma(T{}, c, fragment<T, 2 * Registers>(0), fragment<T, Registers>(20));
    return {{to_bits(c.at[0] + 0.F), to_bits(c.at[1] + 0.F), to_bits(c.at[2] + 0.F), to_bits(c.at[3] + 0.F)}};
  }
};

IMBREX_DEVICE Words<4>* shared_chunk(unsigned number) {
  return reinterpret_cast<Words<4>*>(shared_memory()) + number % warp_width;
}

template <bool Transposed>
struct LoadMatrices : KernelLimits<warp_width> {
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
    return {{to_bits(shuffle_xor(number(0), 1)), to_bits(shuffle_xor(number(1), 16)), ballot(number(2) > 0), 0}};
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

template <class Instruction>
struct Probe : Instruction {
  Memory* memory;

  IMBREX_DEVICE void operator()() const { write(memory->results + lane_number(), Instruction::result(*memory)); }
};

#ifdef __CUDACC__
Memory* allocate() {
  Memory* memory = nullptr;
  check(cudaMallocManaged(&memory, sizeof *memory));
  return memory;
}

void finish() { check(cudaDeviceSynchronize()); }
#else
Memory* allocate() {
  static Memory memory;
  sim::cuda::device().architecture = hopper;  // which has them all
  sim::cuda::device().memory.push_back({&memory, sizeof memory});
  return &memory;
}

void finish() {}
#endif

template <class Instruction>
void report(const char* name, Memory* memory) {
  Context context;
  context.gpu = 0;
  if (!Instruction::runs_on(Instruction::is_specific ? specific_architecture(context) : architecture(context))) return;
  launch(context, {1, warp_width, sizeof memory->source}, Probe<Instruction>{{}, memory});
  finish();
  std::cout << name << ':' << std::hex;
  for (const Words<4>& lane : memory->results) {
    for (const std::uint32_t word : lane.at) std::cout << ' ' << word;
  }
  std::cout << '\n';
}

void report_all() {
  Memory* memory = allocate();
  for (unsigned i = 0; i < 4 * warp_width; ++i) memory->source[i / 4].at[i % 4] = i * 0x20002U + 0x20001U;
  report<Multiply<BFloat16, 2, ampere>>("mma m16n8k16 bf16", memory);
  report<Multiply<Float16, 2, ampere>>("mma m16n8k16 f16", memory);
  report<Multiply<Tf32, 2, ampere>>("mma m16n8k8 tf32", memory);
  report<Multiply<Float16, 1, turing>>("mma m16n8k8 f16", memory);
  report<LoadMatrices<false>>("ldmatrix", memory);
  report<LoadMatrices<true>>("ldmatrix.trans", memory);
  report<CopyAsync>("cp.async", memory);
  report<Exchange>("shfl and vote", memory);
  report<Convert>("cvt to and from 16 bits", memory);
  report<RoundToTf32>("cvt.rna.tf32", memory);
  report<ConvertToBytes>("cvt to 8 bits", memory);
}

}  // namespace
}  // namespace imbrex::tile::cuda

int main() try { imbrex::tile::cuda::report_all(); } catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
