// The tile language, for a kernel's author. docs/reference/tile-language.md lists its names.
#pragma once

#include "imbrex/tensor.h"
#include "imbrex/tile/array.h"
#include "imbrex/tile/random.h"

namespace imbrex::language {

using namespace tile;  // NOLINT(google-build-using-namespace)
using imbrex::ceil_div;
using imbrex::Index;
using imbrex::List;
using imbrex::Pair;
using imbrex::round_up;

// A kernel derives from one of these five, which names its schedule and lists its operands.
template <Schedule Which, class... Tags>
struct Kernel {
  static constexpr Schedule schedule = Which;
  using Operands = List<Tags...>;
};

template <class... Tags>
using Map = Kernel<Schedule::map, Tags...>;
template <class... Tags>
using Rows = Kernel<Schedule::rows, Tags...>;
template <class... Tags>
using Epilogue = Kernel<Schedule::gemm, In<float>, Tags...>;  // the product comes first
using Scores = Kernel<Schedule::attention>;
template <class... Tags>
using Grid = Kernel<Schedule::grid, Tags...>;

// A second base, for a kernel that draws random numbers.
struct Draws {
  Random random{0};

  IMBREX_KERNEL void reseed(std::uint64_t seed) { random = Random(seed); }
};

// Checks an argument. A grid kernel calls this in its `tiles`, which runs on the host.
inline void require(bool condition, const char* message) {
  if (!condition) throw ArgumentError(message);
}

}  // namespace imbrex::language
