// Triton's programs on `checked`: one at a time, with every access tested for its bounds and for races.
#pragma once

#include "jit/triton/blocks.h"
#include "jit/triton/checker.h"
#include "jit/triton/dots.h"
#include "jit/triton/memory.h"

namespace imbrex::triton {

class Program : public ProgramBase {
 public:
  static constexpr int window = 64;

  Program(const Launch& launch, const char* kernel, void* scratch, Watch& watch)
      : ProgramBase(launch, kernel, scratch), watch_(watch) {}

  void locate(const char* place, std::initializer_list<int> arguments) { triton::locate(watch_, place, arguments); }

  template <class T>
  T read(const T* from) {
    admit(watch_, AccessKind::read, from, sizeof(T));
    return *from;
  }

  template <class T>
  T gather(const T* from) {
    return read(from);
  }

  template <class T>
  void write(T* to, T x) {
    admit(watch_, AccessKind::write, to, sizeof(T));
    *to = x;
  }

  template <class T>
  void read(T* to, const T* from, Index stride, int count) {
    admit(watch_, AccessKind::read, from, sizeof(T), stride * Index{sizeof(T)}, count);
    for (int j = 0; j < count; ++j) to[j] = from[j * stride];
  }

  template <class T>
  void write(T* to, Index stride, const T* from, int count) {
    admit(watch_, AccessKind::write, to, sizeof(T), stride * Index{sizeof(T)}, count);
    for (int j = 0; j < count; ++j) to[j * stride] = from[j];
  }

  template <class T, class Function>
  T update(T* at, Order order, Function function) {
    admit_atomic(watch_, AccessKind::atomic_write, order, at, sizeof(T));
    const T old = std::exchange(*at, function(*at));
    if (bitcast<Bits<T>>(old) != bitcast<Bits<T>>(*at)) note_progress(watch_);
    return old;
  }

  template <class T>
  T observe(const T* at, Order order) {
    admit_atomic(watch_, AccessKind::atomic_read, order, at, sizeof(T));
    return *at;
  }

  template <int M, int N, int K>
  static void multiply(tile::TileMemory c, tile::TileMemory a, tile::TileMemory b, bool adds) {
    multiply_plainly(c, a, b, adds);
  }
  static void transpose(tile::TileMemory to, tile::TileMemory from) { transpose_plainly(to, from); }

 private:
  Watch& watch_;
};

template <auto Kernel>
void run(const Context& context, const Launch& launch, const Description& kernel) {
  run_watched(context, launch, kernel,
              [](const Launch& own, const char* name, Watch& watch, void* scratch, Index number) {
                Program(own, name, scratch, watch).run(Kernel, number);
              });
}

}  // namespace imbrex::triton
