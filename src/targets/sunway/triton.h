// Triton's programs on the simulated Sunway chip: each runs on one compute core, with its blocks in LDM.
#pragma once

#include "imbrex/tile/room.h"
#include "imbrex/tile/sunway/micro_kernel.h"
#include "imbrex/tile/sunway/transfers.h"
#include "jit/triton/blocks.h"
#include "jit/triton/dots.h"
#include "jit/triton/faults.h"
#include "jit/triton/memory.h"
#include "targets/sunway/spawn.h"

namespace imbrex::triton {

namespace chip = tile::sunway;

class Program : public ProgramBase {
 public:
  static constexpr int window = 1024;  // on the core's stack

  using ProgramBase::ProgramBase;

  template <class T>
  static T read(const T* from) {
    T x{};
    CRTS_dma_get(&x, from, sizeof x);
    return x;
  }

  template <class T>
  static T gather(const T* from) {
    return read(from);
  }

  template <class T>
  static void write(T* to, T x) {
    CRTS_dma_put(to, &x, sizeof x);
  }

  template <class T>
  static void read(T* to, const T* from, Index stride, int count) {
    if (stride == 0) return std::fill(to, to + count, read(from));
    chip::Transfers transfers;
    transfers.get(reinterpret_cast<f32*>(to), words<T>, as_words(from, stride), count, words<T>);
    transfers.wait();
  }

  template <class T>
  static void write(T* to, Index stride, T* from, int count) {
    if (stride == 0) return write(to, from[count - 1]);
    chip::Transfers transfers;
    transfers.put(as_words(to, stride), reinterpret_cast<f32*>(from), words<T>, count, words<T>);
    transfers.wait();
  }

  template <int M, int N, int K>
  void multiply(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b, bool adds) const {
    if (M % chip::micro_rows == 0 && N % chip::micro_columns == 0)
      return chip::multiply({matrix_of(a), matrix_of(b), matrix_of(c), M, N, K, adds});
    multiply_plainly(c, a, b, adds);
    const Index products = Index{M} * N * K;
    charge(products, 3 * products);
  }

  static void transpose(tile::TileMemory to, tile::TileMemory from) {
    chip::rearrange(matrix_of(from).transposed(), matrix_of(to), to.rows, to.columns);
  }

  // The simulator cannot see plain loops. It is told their operations on elements, and charges them as vectors.
  void charge(Index arithmetic, Index accesses) const {
    chip::note_arithmetic(static_cast<int>(ceil_div(arithmetic, chip::width)));
    for (Index done = 0; done < accesses; done += chip::width) chip::note_access(this, 1);
  }

 private:
  template <class T>
  static constexpr Index words = sizeof(T) / 4;

  // A row for each element.
  template <class T>
  static tile::Matrix<f32> as_words(const T* data, Index stride) {
    return {reinterpret_cast<f32*>(const_cast<T*>(data)), stride * words<T>, 1};
  }
};

template <auto Kernel>
void run_on_cores(const Launch& launch, const Description& kernel) {
  tile::require_room(kernel.scratch_bytes, chip::ldm_floats * Index{sizeof(f32)}, "a Sunway core");
  struct Job : chip::Job {
    Launch launch;
    Description description;
    Fault fault;
  } job{{}, launch, kernel, {}};
  job.groups = static_cast<int>(std::min<Index>(chip::most_groups, ceil_div(launch.programs(), chip::group_cores)));
  const auto enter = [](void* address) {
    Job& own = *static_cast<Job*>(address);
    if (CRTS_cgn >= own.groups) return;
    const chip::Share share = chip::share_of_core(own.launch.programs(), own.groups);
    chip::Arena arena;
    Program program(own.launch, arena.take(own.description.scratch_bytes / Index{sizeof(f32)}));
    for (Index number = 0; number < share.count && own.fault.text == nullptr; ++number) {
      if (const Fault fault = program.run(Kernel, {share[number], 1}); fault.text != nullptr) own.fault = fault;
    }
  };
  sunway::run_on_chip(job, [&] { return athread_spawn(enter, &job); }, [&] { return athread_spawn_cgs(enter, &job); });
  throw_if(job.fault, kernel);
}

template <auto Kernel>
void run(const Context& /*context*/, const Launch& launch, const Description& kernel) {
  launch.failure->capture([&] { run_on_cores<Kernel>(launch, kernel); });
}

}  // namespace imbrex::triton
