// A compute core's scratchpad, and its place in the chip.
#pragma once

#include <crts.h>

#include "imbrex/tile/sunway/chip.h"
#include "imbrex/tile/view.h"

namespace imbrex::tile::sunway {

// The simulator sees vector instructions through simd.h, and has to be told of scalar ones.
#ifdef IMBREX_SIMULATES_SUNWAY
using sim::sunway::note_access;
using sim::sunway::note_arithmetic;
#else
inline void note_access(const void* /*address*/, int /*bytes*/) {}
inline void note_arithmetic(int /*operations*/) {}
#endif

template <class T>
T read(const T* from) {
  note_access(from, sizeof(T));
  return *from;
}

inline void write(float* to, float x) {
  note_access(to, sizeof x);
  *to = x;
}

// Element by element, for what has to be transposed or spread.
inline void rearrange(Matrix<const float> from, Matrix<float> to, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) write(to.at(row, column), read(from.at(row, column)));
  }
}

// Cores that ask for the same sizes get the same addresses, as a broadcast needs.
class Arena {
 public:
  Arena() = default;
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  ~Arena() {
    while (count_-- > 0) ldm_free(blocks_[count_].data, blocks_[count_].bytes);
  }

  // Aligned for vectors.
  float* take(Index floats) {
    constexpr std::size_t alignment = width * sizeof(float);
    const std::size_t bytes = round_up(floats, width) * sizeof(float) + alignment;
    blocks_[count_] = {ldm_malloc(bytes), bytes};
    auto* data = static_cast<char*>(blocks_[count_++].data);
    return reinterpret_cast<float*>(data + -reinterpret_cast<std::uintptr_t>(data) % alignment);
  }

 private:
  struct Block {
    void* data;
    std::size_t bytes;
  };

  Block blocks_[32] = {};
  int count_ = 0;
};

// The tasks of one of `teams` equal teams: its own number, and then every so many.
struct Share {
  Index first, step, count;

  Share(Index tasks, Index team, Index teams) : first(team), step(teams), count(ceil_div(tasks - team, teams)) {}
  Index operator[](Index number) const { return first + number * step; }
};

// Neighbouring tasks go to different groups, each of which has its own path to memory.
inline Share share_of_core(Index tasks, int groups) {
  return {tasks, Index{CRTS_tid} * groups + CRTS_cgn, Index{groups} * group_cores};
}

}  // namespace imbrex::tile::sunway
