// One core's side of a DMA or RMA transfer, from when it is issued until a wait takes its reply.
#pragma once

#include <cstddef>
#include <vector>

namespace imbrex::sim::sunway {

// Rows of main memory, or one row of LDM.
struct Blocks {
  char* data = nullptr;
  std::size_t length = 0, block = 0, gap = 0;

  // Calls visit(a row, its offset in the dense copy).
  template <class Visit>
  void for_each(Visit visit) const {
    for (std::size_t offset = 0; offset < length; offset += block) visit(data + offset / block * (block + gap), offset);
  }
};

struct Transfer {
  char* ldm;
  std::size_t length;
  bool fills_ldm;
  volatile int* reply;
  Blocks main = {};              // for DMA
  std::vector<char> bytes = {};  // what its source held, unless that is main memory
  double done = -1;              // the cycle, once that is known

  bool overlaps(const Transfer& other) const { return ldm < other.ldm + other.length && other.ldm < ldm + length; }
};

}  // namespace imbrex::sim::sunway
