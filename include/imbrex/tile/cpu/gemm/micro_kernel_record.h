// One record describes a micro-kernel on packed operands. The driver in packed.h runs any of them, so a new
// matrix instruction needs only its record, listed in micro_kernels.h.
#pragma once

#include <limits>

#include "imbrex/tile/context.h"
#include "imbrex/tile/cpu/prefetcher.h"

namespace imbrex::tile::cpu {

// The most steps of K over which a line has one scale. Rounding error grows with its square root.
constexpr Index scale_k = 256;

// A or B as a matrix of K by its lines: the rows of A, or the columns of B.
struct Operand {
  AnyMatrix matrix;
  Index lines;
  const float* centre = nullptr;  // int8 subtracts it first. It runs along the axis whose elements are adjacent.

  bool has_adjacent_lines() const { return matrix.column_stride == 1; }
};

// What is done to an operand before it is rounded. The arrays have an element for each step of K.
struct Scaling {
  const float* factors = nullptr;      // They multiply the steps.
  const float* weights = nullptr;      // They give the guard the other operand's squared size at each step.
  float unit = 1;                      // It multiplies the result.
  const float* sum_weights = nullptr;  // If int8 is given these, they weigh the steps in `PackedMatrix::sums`.
};

// One block of a group of lines.
struct PackTask {
  Span lines;
  Index block;
};

// An operand cut into panels of MR or NR lines. A panel is a run of blocks along K, in the micro-kernel's own layout.
struct PackedMatrix {
  Operand source;
  Scaling scaling;
  Index size_k, block_k, blocks;
  Index panel_lines, block_bytes;
  char* data;
  std::uint8_t* in_float;  // A flag for each panel and block says that its tiles must be computed from the source.

  // What packing found: matrices of the blocks by the lines.
  Index stride;
  float* squares;  // Each is the sum of the scaled values' squares.
  float* steps;    // Each is the square of the distance between two integers.
  float* signal;   // Each is the sum of the squares, times their steps' weights.
  float* sums;     // If this is not null, it gets the sums of the source's values.

  Index panel_bytes() const { return blocks * block_bytes; }
  Index k_of(Index block) const { return std::min(block_k, size_k - block * block_k); }
  char* at(Index line, Index block) const { return data + line / panel_lines * panel_bytes() + block * block_bytes; }
  std::uint8_t& flag(Index line, Index block) const { return in_float[line / panel_lines * blocks + block]; }
  Index flag_count() const { return stride / panel_lines * blocks; }
  bool has_flags() const { return std::memchr(in_float, 1, flag_count()) != nullptr; }
  void clear_flags() const { std::fill_n(in_float, flag_count(), 0); }

  // Returns a matrix whose first lines and block are those of the task, and whose source is a copy of just those.
  PackedMatrix part(PackTask task, AnyMatrix copy) const {
    const Index k = task.block * block_k, line = task.lines.first;
    const auto from = [](auto* array, Index first) { return array != nullptr ? array + first : nullptr; };
    PackedMatrix part = *this;
    part.source = {copy, task.lines.count, from(source.centre, source.has_adjacent_lines() ? line : k)};
    part.scaling = {from(scaling.factors, k), from(scaling.weights, k), scaling.unit, from(scaling.sum_weights, k)};
    part.size_k = k_of(task.block);
    part.data = at(line, task.block);
    part.in_float = &flag(line, task.block);
    for (float** array : {&part.squares, &part.steps, &part.signal, &part.sums})
      *array = from(*array, task.block * stride + line);
    return part;
  }
};

struct Packing {
  Index panel_lines;  // MR or NR
  Index group_lines;  // A task takes at most so many, in whole panels and vectors. Scratch holds their block.
  Index (*block_bytes)(Index block_k);
  void (*pack)(const PackedMatrix& packed, PackTask task, PackTask next, float* scratch);
};

// C = A B + bias or C, for one panel of A by `tiles` whole panels of B. The bias or C may be C, or absent.
struct PanelProduct {
  const char *a, *b;  // They point at the first block.
  Index b_panel_bytes, tiles;
  Index size_k, block_k;
  Matrix<float> c;
  Matrix<const float> bias_or_c;
  Index rows = std::numeric_limits<Index>::max();  // No further rows of C or of the bias are touched.
};

struct MicroKernel {
  const char* name;
  NumberFormat format;
  Index (*block_k)(Index size_k);  // It returns a multiple of KR, up to `scale_k`.
  Packing a, b;
  void (*multiply)(const PanelProduct& product, Prefetcher& prefetcher);
  bool (*is_supported)();  // Both the processor and the system have to allow it.
  bool (*pays)();          // It says whether this beats the next wider format here.

  // Around each task's calls of `multiply`, on its thread. They may be null.
  void (*enter)() = nullptr;
  void (*leave)() = nullptr;
};

}  // namespace imbrex::tile::cpu
