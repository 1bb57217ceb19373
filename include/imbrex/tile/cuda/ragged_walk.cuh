// A block's way along a row that may start and end anywhere, or whose operands differ in format. Between its two ends
// it goes in strips, which start where the first operand has a chunk.
#pragma once

#include "imbrex/tile/cuda/map.cuh"
#include "imbrex/tile/cuda/row_walk.cuh"

namespace imbrex::tile::cuda {

// An operand whose chunks lie elsewhere is read an element at a time.
struct RaggedCursor {
  using Floats = Strip;
  Index column;

  IMBREX_DEVICE auto load(Counter counter) const { return count_from<strip_width>(counter, column); }
  IMBREX_DEVICE Strip load(Line line) const { return StripCursor{strip_width}.load(strip_of(line)); }
  IMBREX_DEVICE Strip load(float* sums) const { return load(Line{sums, Format::float32}); }

  IMBREX_DEVICE void store(Line line, Strip x) const { StripCursor{strip_width}.store(strip_of(line), x); }
  IMBREX_DEVICE void store(float* sums, Strip x) const { store(Line{sums, Format::float32}, x); }

  IMBREX_DEVICE void store(OutputLine out, Strip x) const {
    if (out.data.data != nullptr) store(out.data, x);
  }

  IMBREX_DEVICE AnyMatrix strip_of(Line line) const { return AnyMatrix{line.data, 0, 1, line.format}.from(0, column); }
};

struct RaggedWalk : RowWalk<1> {
  unsigned head = 0;  // the columns before the first strip

  IMBREX_DEVICE static RaggedWalk along(Index length, AnyMatrix first) {
    const auto to_strip =
        static_cast<Index>((0 - reinterpret_cast<std::uintptr_t>(first.data)) / bytes_of(first.format) % strip_width);
    return {{length}, static_cast<unsigned>(to_strip < length ? to_strip : length)};
  }

  template <class Visit>
  IMBREX_DEVICE void each(Visit visit) const {
    const Index tail = (length - head) % strip_width, thread = thread_number();
    IMBREX_NO_UNROLL
    for (Index column = head + thread * strip_width; column < length - tail; column += step() * strip_width)
      visit(RaggedCursor{column});
    if (thread < head + tail) visit(RowCursor<1>{thread < head ? thread : length - 1 - (thread - head)});
  }

  // A scan gives threads other columns than `each` does.
  template <class Pointer, class E>
  IMBREX_DEVICE void scan(Pointer to, const E& value) const {
    sync_block();
    RowWalk::scan(to, value);
    sync_block();
  }

  template <class Fold, class... E>
  IMBREX_DEVICE Totals<float, sizeof...(E)> reduce(Fold fold, const E&... values) const {
    return reduce_along(*this, fold, values...);
  }
};

}  // namespace imbrex::tile::cuda
