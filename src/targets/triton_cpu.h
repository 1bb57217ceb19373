// Triton's programs on a CPU: each runs to its end on one thread, with its blocks in that thread's scratch memory.
#pragma once

#include "jit/triton/blocks.h"
#include "jit/triton/memory.h"

namespace imbrex::triton {

class Program : public ProgramBase {
 public:
  static constexpr int window = 64;
  static constexpr bool reaches_memory = true;

  Program(const Launch& launch, const char* kernel, Worker& worker)
      : ProgramBase(launch, kernel, worker.scratch), worker_(worker) {}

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
  T update(T* at, Order order, Function function) const {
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
  T observe(const T* at, Order /*order*/) const {
    if (__atomic_load_n(worker_.has_failed, __ATOMIC_RELAXED)) fail("another program has failed");
    return bitcast<T>(__atomic_load_n(reinterpret_cast<const Bits<T>*>(at), __ATOMIC_SEQ_CST));
  }

  void multiply(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b) {
    multiply_blocks(c, a, b, worker_.prefetcher);
  }

  static void transpose(tile::TileMemory to, tile::TileMemory from) {
    to.columns % (line_bytes / sizeof(f32)) == 0 ? transpose_block(to, from) : transpose_plainly(to, from);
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
};

template <auto Kernel>
void run(const Context& context, const Launch& launch, const Description& kernel) {
  run_on_threads(context, launch, kernel, [](const Launch& own, const char* name, Worker& worker, tile::Span numbers) {
    Program program(own, name, worker);
    for (Index number = numbers.first; number < numbers.end(); ++number) program.run(Kernel, number);
  });
}

}  // namespace imbrex::triton
