// Triton's programs on `checked`: one at a time, with every access tested for its bounds and for races.
#pragma once

#include "jit/triton/blocks.h"
#include "jit/triton/dots.h"
#include "jit/triton/memory.h"

namespace imbrex::triton {

class Program : public ProgramBase {
 public:
  static constexpr int window = 64;

  Program(const Launch& launch, void* scratch, Watch& watch) : ProgramBase(launch, scratch), watch_(watch) {}

  void locate(const char* place, std::initializer_list<int> arguments) {
    stop_at(library().checker.locate(watch_, place, arguments.begin(), arguments.size()));
  }

  template <class T>
  T read(const T* from) {
    admit(AccessKind::read, from, sizeof(T));
    return *from;
  }

  template <class T>
  T gather(const T* from) {
    return read(from);
  }

  template <class T>
  void write(T* to, T x) {
    admit(AccessKind::write, to, sizeof(T));
    *to = x;
  }

  template <class T>
  void read(T* to, const T* from, Index stride, int count) {
    admit(AccessKind::read, from, sizeof(T), stride * Index{sizeof(T)}, count);
    for (int j = 0; j < count; ++j) to[j] = from[j * stride];
  }

  template <class T>
  void write(T* to, Index stride, const T* from, int count) {
    admit(AccessKind::write, to, sizeof(T), stride * Index{sizeof(T)}, count);
    for (int j = 0; j < count; ++j) to[j * stride] = from[j];
  }

  template <class T, class Function>
  T update(T* at, Order order, Function function) {
    admit_atomic(AccessKind::atomic_write, order, at, sizeof(T));
    const T old = std::exchange(*at, function(*at));
    if (bitcast<Bits<T>>(old) != bitcast<Bits<T>>(*at)) library().checker.note_progress(watch_);
    return old;
  }

  template <class T>
  T observe(const T* at, Order order) {
    admit_atomic(AccessKind::atomic_read, order, at, sizeof(T));
    return *at;
  }

  template <int M, int N, int K>
  static void multiply(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b, bool adds) {
    multiply_plainly(c, a, b, adds);
  }
  static void transpose(tile::TileMemory to, tile::TileMemory from) { transpose_plainly(to, from); }

 private:
  void stop_at(const char* fault) const {
    if (fault != nullptr) fail(fault);
  }

  void admit(AccessKind kind, const void* first, Index bytes, Index stride = 0, int count = 1) {
    stop_at(library().checker.admit(watch_, kind, first, bytes, stride, count));
  }

  void admit_atomic(AccessKind kind, Order order, const void* at, Index bytes) {
    stop_at(library().checker.admit_atomic(watch_, kind, order, at, bytes));
  }

  Watch& watch_;
};

template <auto Kernel>
void run(const Context& context, const Launch& launch, const Description& kernel) {
  launch.library->checker.run(context, launch, kernel,
                              [](const Launch& own, Watch& watch, void* scratch, Index number) {
                                return Program(own, scratch, watch).run(Kernel, {number, 1});
                              });
}

}  // namespace imbrex::triton
