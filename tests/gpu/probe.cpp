// Runs instructions on fixed data, and prints what each thread got. It is built for a GPU and for the simulator.
//
// Its argument is a probe's name, or --list for those that the GPU can run. Without one it runs them all.
#include <iostream>
#include <string>
#include <vector>

#include "asynchronous_probes.cuh"

namespace imbrex::tile::cuda::probes {
namespace {

constexpr Index matrix_chunks = matrix_bytes / chunk_bytes, result_chunks = 512;
using Chunks = std::vector<Words<4>>;

#ifdef __CUDACC__
Words<4>* to_device(Chunks& chunks) {
  Words<4>* copy = nullptr;
  check(cudaMalloc(&copy, chunks.size() * chunk_bytes));
  check(cudaMemcpy(copy, chunks.data(), chunks.size() * chunk_bytes, cudaMemcpyHostToDevice));
  return copy;
}

void from_device(Chunks& chunks, const Words<4>* copy) {
  check(cudaMemcpy(chunks.data(), copy, chunks.size() * chunk_bytes, cudaMemcpyDeviceToHost));
}

template <class Instruction>
bool can_run(const Context& context) {
  return Instruction::runs_on(Instruction::is_specific ? specific_architecture(context) : architecture(context));
}
#else
Words<4>* to_device(Chunks& chunks) {
  sim::cuda::device().memory = {{chunks.data(), chunks.size() * chunk_bytes}};
  return chunks.data();
}

void from_device(Chunks& /*chunks*/, const Words<4>* /*copy*/) {}

template <class Instruction>
bool can_run(const Context& /*context*/) {
  sim::cuda::device().architecture = Instruction::runs_on(hopper)  ? hopper
                                     : Instruction::runs_on(volta) ? volta
                                                                   : blackwell;
  return true;
}
#endif

template <class Instruction>
struct Probe : Instruction {
  Memory memory;

  IMBREX_DEVICE void operator()() const { write(memory.results + thread_in_grid(), Instruction::result(memory)); }
};

// The source, the target and the results.
Chunks initial_memory() {
  Chunks chunks(2 * matrix_chunks + result_chunks);
  // Odd, so that no two make a subnormal float, which TMA's reduction would flush.
  const auto number = [](unsigned i) { return BFloat16::narrow(static_cast<float>((i * 7 + i / 61) % 13 * 2) - 13); };
  for (unsigned i = 0; i < 4 * matrix_chunks; ++i) chunks[i / 4].at[i % 4] = number(2 * i) | number(2 * i + 1) << 16;
  return chunks;
}

template <class Instruction>
void report(const std::string& name, const std::string& wanted, int cluster_blocks = 1) {
  Context context;
  context.gpu = 0;
  if (!can_run<Instruction>(context)) return;
  if (wanted == "--list") std::cout << name << '\n';
  if (!wanted.empty() && wanted != name) return;

  Chunks chunks = initial_memory();
  Words<4>* start = to_device(chunks);
  Memory memory{{}, {}, start, start + matrix_chunks, start + 2 * matrix_chunks};
  if (Instruction::is_specific) {
    const auto boxes = [](void* data) {
      return Boxes::of({data, {0, 0, 0, 0, 0, 0, 64, 1}, Format::bfloat16}, {}, matrix_rows - 8, 56, 64)
          .value_or(Boxes{});
    };
    memory.source_boxes = boxes(memory.source);
    memory.target_boxes = boxes(memory.target);
  }
  launch(context,
         {cluster_blocks, Instruction::most_threads, AlignedShared::overhead + 2 * matrix_bytes, cluster_blocks},
         Probe<Instruction>{{}, memory});
  from_device(chunks, start);
  for (std::size_t i = matrix_chunks; i < chunks.size(); ++i) {
    for (const std::uint32_t word : chunks[i].at) std::cout << ' ' << std::hex << word;
  }
  std::cout << '\n';
}

void report_all(const std::string& wanted) {
  report<Multiply<BFloat16, 2, ampere>>("mma m16n8k16 bf16", wanted);
  report<Multiply<Float16, 2, ampere>>("mma m16n8k16 f16", wanted);
  report<Multiply<Tf32, 2, ampere>>("mma m16n8k8 tf32", wanted);
  report<Multiply<Float16, 1, turing>>("mma m16n8k8 f16", wanted);
  report<MultiplyInQuadpairs<false, false>>("mma m8n8k4 row.col", wanted);
  report<MultiplyInQuadpairs<false, true>>("mma m8n8k4 row.row", wanted);
  report<MultiplyInQuadpairs<true, false>>("mma m8n8k4 col.col", wanted);
  report<MultiplyInQuadpairs<true, true>>("mma m8n8k4 col.row", wanted);
  report<LoadMatrices<false>>("ldmatrix", wanted);
  report<LoadMatrices<true>>("ldmatrix.trans", wanted);
  report<StoreMatrices>("stmatrix", wanted);
  report<CopyAsync>("cp.async", wanted);
  report<Exchange>("shfl and vote", wanted);
  report<Exponential>("ex2", wanted);
  report<Convert>("cvt to and from 16 bits", wanted);
  report<RoundToTf32>("cvt.rna.tf32", wanted);
  report<ConvertToBytes>("cvt to 8 bits", wanted);
  report<BarrierPhases>("mbarrier", wanted);
  report<Turns>("named barriers and setmaxnreg", wanted);
  report<LoadBox<1>>("TMA load", wanted);
  report<LoadBox<2>>("TMA multicast and a remote arrival", wanted, 2);
  report<LoadBytes>("TMA bulk load", wanted);
  report<Store<false>>("TMA store", wanted);
  report<Store<true>>("TMA reduction", wanted);
  report<GroupProduct<false, false>>("wgmma", wanted);
  report<GroupProduct<true, false>>("wgmma, A transposed", wanted);
  report<GroupProduct<false, true>>("wgmma, B transposed", wanted);
  report<GroupProduct<true, true>>("wgmma, both transposed", wanted);
  report<GroupProductFromRegisters>("wgmma, A in registers", wanted);
  report<TensorMemoryProduct>("tcgen05.mma", wanted);
}

}  // namespace
}  // namespace imbrex::tile::cuda::probes

int main(int count, char** arguments) try {
  imbrex::tile::cuda::probes::report_all(count > 1 ? arguments[1] : "");
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
