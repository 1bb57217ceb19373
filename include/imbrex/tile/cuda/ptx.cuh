// One thin wrapper for each instruction. sim/cuda/instructions.h has the same names for the host.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "imbrex/tile/cuda/vocabulary.cuh"

// A system call of PTX. `assert` would vanish with NDEBUG.
extern "C" __device__ void __assertfail(const char*, const char*, unsigned, const char*, size_t);

namespace imbrex::tile::cuda {

IMBREX_DEVICE unsigned thread_number() { return threadIdx.x; }
IMBREX_DEVICE unsigned block_threads() { return blockDim.x; }
IMBREX_DEVICE Index block_number() { return blockIdx.x; }
IMBREX_DEVICE Index grid_blocks() { return gridDim.x; }

IMBREX_DEVICE char* shared_memory() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

IMBREX_DEVICE void sync_block() { __syncthreads(); }
IMBREX_DEVICE float shuffle_xor(float x, int distance) { return __shfl_xor_sync(~0U, x, distance); }
IMBREX_DEVICE std::uint32_t shuffle(std::uint32_t word, unsigned lane) { return __shfl_sync(~0U, word, lane); }
IMBREX_DEVICE std::uint32_t ballot(bool vote) { return __ballot_sync(~0U, vote); }

// A device-side assertion, as stock's kernels have for a wrong index.
IMBREX_DEVICE void trap(const char* message) { __assertfail(message, "imbrex", 0, "a kernel", sizeof(char)); }

// Reads global or shared memory.
template <class T>
IMBREX_DEVICE T read(const T* from) {
  return *from;
}

template <class T>
IMBREX_DEVICE void write(T* to, T value) {
  *to = value;
}

// Reads the words as a built-in vector, which the compiler does not take apart.
IMBREX_DEVICE Words<4> read(const Words<4>* from) {
  const uint4 words = *reinterpret_cast<const uint4*>(from);
  return {{words.x, words.y, words.z, words.w}};
}

IMBREX_DEVICE void write(Words<4>* to, Words<4> words) {
  *reinterpret_cast<uint4*>(to) = make_uint4(words.at[0], words.at[1], words.at[2], words.at[3]);
}

IMBREX_DEVICE Words<2> read(const Words<2>* from) {
  const uint2 words = *reinterpret_cast<const uint2*>(from);
  return {{words.x, words.y}};
}

IMBREX_DEVICE void write(Words<2>* to, Words<2> words) {
  *reinterpret_cast<uint2*>(to) = make_uint2(words.at[0], words.at[1]);
}

IMBREX_DEVICE std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Fills a chunk with `bytes` bytes, and then with zeros.
IMBREX_DEVICE void copy_async(void* shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(shared)), "l"(__cvta_generic_to_global(global)), "r"(bytes)
               : "memory");
}

IMBREX_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until only this thread's newest `Pending` groups may be unfinished.
template <int Pending>
IMBREX_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" : : "n"(Pending) : "memory");
}

// Four matrices of 8 chunks. Lane i gives the address of row i % 8 of matrix i / 8.
template <bool Transposed>
IMBREX_DEVICE Words<4> load_matrices(const void* row) {
  Words<4> to;
  if constexpr (Transposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to.at[0]), "=r"(to.at[1]), "=r"(to.at[2]), "=r"(to.at[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
  return to;
}

#define IMBREX_MMA(Type, shape, type)                                                                   \
  IMBREX_DEVICE void mma(Type /*type*/, Accumulator& c, Words<4> a, Words<2> b) {                       \
    asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                                \
                 ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])                           \
                 : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b.at[0]), "r"(b.at[1])); \
  }
IMBREX_MMA(BFloat16, "m16n8k16", "bf16")
IMBREX_MMA(Float16, "m16n8k16", "f16")
IMBREX_MMA(Tf32, "m16n8k8", "tf32")
#undef IMBREX_MMA

IMBREX_DEVICE void mma(Float16 /*type*/, Accumulator& c, Words<2> a, Words<1> b) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
               : "+f"(c.at[0]), "+f"(c.at[1]), "+f"(c.at[2]), "+f"(c.at[3])
               : "r"(a.at[0]), "r"(a.at[1]), "r"(b.at[0]));
}

// Volta's: each quadpair has a product of 8 x 8 x 4 of its own. A transposed operand's lane has one step of K.
#define IMBREX_QUADPAIR_MMA(layouts)                                                                       \
  asm volatile("mma.sync.aligned.m8n8k4." layouts                                                          \
               ".f32.f16.f16.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9}, {%10, %11},"                  \
               " {%0, %1, %2, %3, %4, %5, %6, %7};"                                                        \
               : "+f"(c[0].at[0]), "+f"(c[0].at[1]), "+f"(c[0].at[2]), "+f"(c[0].at[3]), "+f"(c[1].at[0]), \
                 "+f"(c[1].at[1]), "+f"(c[1].at[2]), "+f"(c[1].at[3])                                      \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(b.at[0]), "r"(b.at[1]))

template <bool TransposedA, bool TransposedB>
IMBREX_DEVICE void quadpair_mma(Accumulator* c, Words<2> a, Words<2> b) {
  if constexpr (TransposedA && TransposedB) IMBREX_QUADPAIR_MMA("col.row");
  if constexpr (TransposedA && !TransposedB) IMBREX_QUADPAIR_MMA("col.col");
  if constexpr (!TransposedA && TransposedB) IMBREX_QUADPAIR_MMA("row.row");
  if constexpr (!TransposedA && !TransposedB) IMBREX_QUADPAIR_MMA("row.col");
}
#undef IMBREX_QUADPAIR_MMA

// 2^x within two units in the last place. Subnormal results become zero.
IMBREX_DEVICE float fast_exp2(float x) {
  float power = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

// Rounds to the nearest, with ties away from zero.
IMBREX_DEVICE std::uint32_t round_to_tf32(float x) {
  std::uint32_t bits = 0;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

// Two numbers in a word, the first at the bottom.
IMBREX_DEVICE std::uint32_t narrow(BFloat16 /*type*/, Pair<float> pair) {
  const __nv_bfloat162_raw both = __floats2bfloat162_rn(pair.first, pair.second);
  return both.x | std::uint32_t{both.y} << 16;
}

IMBREX_DEVICE std::uint32_t narrow(Float16 /*type*/, Pair<float> pair) {
  const __half2_raw both = __floats2half2_rn(pair.first, pair.second);
  return both.x | std::uint32_t{both.y} << 16;
}

IMBREX_DEVICE float widen(Float16 half) { return __half2float(__ushort_as_half(half.bits)); }

}  // namespace imbrex::tile::cuda
