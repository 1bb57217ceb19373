// Triton's programs on a CPU: each runs to its end on one thread, with its blocks in that thread's scratch memory.
#pragma once

#include "jit/triton/blocks.h"
#include "jit/triton/dots.h"
#include "jit/triton/memory.h"

namespace imbrex::triton {

template <class T, int M, int N, int K>
const DotUnit& unit_for(const ProgramBase& program) {
  constexpr FactorType type = std::is_same_v<T, i8>     ? FactorType::int8
                              : std::is_same_v<T, bf16> ? FactorType::bfloat16
                              : std::is_same_v<T, f16>  ? FactorType::float16
                                                        : FactorType::float32;
  static const DotUnit* const unit = program.library().dot_unit_for(type, {M, N, K});
  if (unit == nullptr) program.fail("the target in use has no unit that multiplies these blocks rightly");
  return *unit;
}

class Program : public ProgramBase {
 public:
  static constexpr int window = 64;
  static constexpr bool reaches_memory = true;

  Program(const Launch& launch, Worker& worker) : ProgramBase(launch, worker.scratch), worker_(worker) {}

  // Volatile, since a kernel may wait in a loop for another program to write it.
  template <class T>
  static T read(const T* from) {
    return *static_cast<const volatile T*>(from);
  }

  template <class T>
  static T gather(const T* from) {
    return *from;
  }

  template <class T>
  static void write(T* to, T x) {
    *to = x;
  }

  template <class T>
  void read(T* to, const T* from, Index stride, int count) {
    if (stride == 1) return copy(to, from, count);
    for (int j = 0; j < count; ++j) to[j] = from[j * stride];
  }

  template <class T>
  void write(T* to, Index stride, const T* from, int count) {
    if (stride == 1) return copy(to, from, count);
    for (int j = 0; j < count; ++j) to[j * stride] = from[j];
  }

  // Before a load or a store, with the addresses of its first two lines.
  template <int Access, int Lines, int Length, class T>
  void prefetch_next(const T* first, const T* second = nullptr) {
    if constexpr (Access < Prefetcher::most_accesses)
      worker_.prefetcher.expect(
          Access, {bitcast<Index>(first), bitcast<Index>(second) - bitcast<Index>(first), Length * sizeof(T), Lines});
  }

  void fetch_ahead(int elements) { worker_.prefetcher.advance(elements); }

  template <class T, class Function>
  T update(T* at, Order order, Function function) {
    if (worker_.is_alone) return std::exchange(*at, function(*at));
    auto* word = reinterpret_cast<Bits<T>*>(at);
    auto old = bitcast<Bits<T>>(observe(at, order));
    while (!__atomic_compare_exchange_n(word, &old, bitcast<Bits<T>>(function(bitcast<T>(old))), true, __ATOMIC_SEQ_CST,
                                        __ATOMIC_RELAXED)) {
    }
    return bitcast<T>(old);
  }

  // A program that has failed may hold the lock that this one waits for.
  template <class T>
  T observe(const T* at, Order /*order*/) {
    if (__atomic_load_n(worker_.has_failed, __ATOMIC_RELAXED)) fail("another program has failed");
    if (worker_.shares_its_core && ++polls_ % 64 == 0) library().let_others_run();
    return bitcast<T>(__atomic_load_n(reinterpret_cast<const Bits<T>*>(at), __ATOMIC_SEQ_CST));
  }

  template <int M, int N, int K, class T = f32>
  void multiply(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b, bool adds) {
    library().multiply_blocks(unit_for<T, M, N, K>(*this), {matrix_of(c), matrix_of(a), matrix_of(b), {M, N, K}, adds},
                              worker_.prefetcher);
  }

  void transpose(tile::TileMemory to, tile::TileMemory from) const {
    to.columns % (line_bytes / sizeof(f32)) == 0 ? library().transpose_block(to, from) : transpose_plainly(to, from);
  }

 private:
  template <class T>
  static void copy(T* to, const T* from, int count) {
    constexpr int step = line_bytes / sizeof(T);
    int j = 0;
    for (; j + step <= count; j += step) {
      *reinterpret_cast<Line*>(to + j) = *reinterpret_cast<const Line*>(from + j);
      asm("");  // or the loop becomes a call of memcpy, which is slow to start
    }
    if (j < count) std::memcpy(to + j, from + j, (count - j) * sizeof(T));
  }

  using Line = char __attribute__((vector_size(line_bytes), aligned(1), may_alias));

  Worker& worker_;
  unsigned polls_ = 0;
};

template <class T, int Rows, int Stride>
FactorRows rows_of(T (&block)[Rows][Stride]) {
  return {block, Stride};
}

template <class T, int Rows>
FactorRows rows_of(const T* (&rows)[Rows]) {
  return {nullptr, 0, reinterpret_cast<const void* const*>(rows)};
}

// A product of narrow factors, which are packed for the processor's fastest unit. `IsTurned` says that a factor lies
// column by column.
template <class T, int M, int N, int K>
struct NarrowDot {
  template <bool IsTurned, int ToStride, class From>
  static void pack_left(const Program& program, f32 (&to)[M][ToStride], From& from) {
    unit_for<T, M, N, K>(program).pack_left({rows_of(from), IsTurned, M, K}, {to[0], ToStride, 1});
  }

  template <bool IsTurned, int ToStride, class From>
  static void pack_right(const Program& program, f32 (&to)[K][ToStride], From& from) {
    unit_for<T, M, N, K>(program).pack_right({rows_of(from), !IsTurned, N, K}, {to[0], ToStride, 1});
  }

  template <class Sum, int CStride, int AStride, int BStride>
  static void multiply(Program& program, Sum (&c)[M][CStride], f32 (&a)[M][AStride], f32 (&b)[K][BStride], bool adds) {
    const tile::TileMemory sums{reinterpret_cast<f32*>(c[0]), M, N, CStride};
    program.multiply<M, N, K, T>(sums, memory_of<M, K>(a), memory_of<K, N>(b), adds);
  }
};

template <auto Kernel>
void run(const Context& context, const Launch& launch, const Description& kernel) {
  launch.library->run_on_threads(context, launch, kernel, [](const Launch& own, Worker& worker, tile::Span numbers) {
    return Program(own, worker).run(Kernel, numbers);
  });
}

}  // namespace imbrex::triton
