// The wrappers of tile/cuda/ptx.cuh and launch.cuh, for the host.
#pragma once

#include <cstring>
#include <string>

#include "imbrex/tile/cuda/launch_log.cuh"
#include "sim/cuda/device.h"

namespace imbrex::sim::cuda {

// `written` is null for a read.
void check_access(const void* address, int bytes, const void* written);
void store(void* to, const void* from, int bytes);
void quadpair_mma(tile::cuda::Accumulator* c, Pair<tile::cuda::Words<2>> operands, Pair<bool> transposes);
void land_copies(int pending_groups);
tile::cuda::Words<4> load_matrices(const void* row, bool transposed);

}  // namespace imbrex::sim::cuda

namespace imbrex::tile::cuda {

unsigned thread_number();
unsigned block_threads();
Index block_number();
Index grid_blocks();
char* shared_memory();

void sync_block();
float shuffle_xor(float x, int distance);
std::uint32_t shuffle(std::uint32_t word, unsigned lane);
std::uint32_t ballot(bool vote);
[[noreturn]] void trap(const char* message);

template <class T>
T read(const T* from) {
  sim::cuda::check_access(from, sizeof(T), nullptr);
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
void write(T* to, T value) {
  sim::cuda::store(to, &value, sizeof value);
}

// The destination is poisoned now, and filled only by the wait.
void copy_async(void* shared, const void* global, int bytes);
void commit_copies();

template <int Pending>
void wait_for_copies() {
  sim::cuda::land_copies(Pending);
}

template <bool Transposed>
Words<4> load_matrices(const void* row) {
  return sim::cuda::load_matrices(row, Transposed);
}

void mma(BFloat16 type, Accumulator& c, Words<4> a, Words<2> b);
void mma(Float16 type, Accumulator& c, Words<4> a, Words<2> b);
void mma(Tf32 type, Accumulator& c, Words<4> a, Words<2> b);
void mma(Float16 type, Accumulator& c, Words<2> a, Words<1> b);

template <bool TransposedA, bool TransposedB>
void quadpair_mma(Accumulator* c, Words<2> a, Words<2> b) {
  sim::cuda::quadpair_mma(c, {a, b}, {TransposedA, TransposedB});
}

float fast_exp2(float x);
std::uint32_t round_to_tf32(float x);
std::uint32_t narrow(BFloat16 type, Pair<float> pair);
std::uint32_t narrow(Float16 type, Pair<float> pair);
float widen(Float16 half);

inline int architecture(const Context& /*context*/) { return sim::cuda::device().architecture; }

template <class Kernel>
void launch(const Context& context, Grid grid, const Kernel& kernel) {
  static_assert(sizeof(Kernel) <= 4096, "a kernel's arguments may take 4 KiB");
  if (grid.threads > Kernel::most_threads || !Kernel::runs_on(architecture(context)))
    throw sim::Fault("a kernel was launched beyond its limits");
  log_launch(typeid(Kernel));
  sim::cuda::device().launch(grid, [&] { kernel(); });
}

}  // namespace imbrex::tile::cuda
