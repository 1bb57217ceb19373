// The `map` schedule: a thread takes a strip of eight columns, which is one or two chunks of each operand.
#pragma once

#include <utility>

#include "imbrex/tile/cuda/memory.cuh"

namespace imbrex::tile::cuda {

constexpr int strip_width = 8;
constexpr int map_threads = 256;

using Strip = Lanes<float, strip_width>;

// Reads through a matrix that starts at the strip, or from a strip that is already in registers.
struct StripCursor {
  using Floats = Strip;
  int count;  // of lanes inside the row

  IMBREX_DEVICE static StripCursor at(Index column, Index columns) {
    return {columns - column < strip_width ? static_cast<int>(columns - column) : strip_width};
  }

  IMBREX_DEVICE static Strip load(Strip held) { return held; }
  IMBREX_DEVICE static auto load(Counter counter) { return count_from<strip_width>(counter, 0); }

  IMBREX_DEVICE Strip load(AnyMatrix from) const {
    if (is_chunks(from))
      return from.is_float() ? read_floats<strip_width>(from.data) : read_halves(from.data, from.format);
    Strip x = 0.F;
    IMBREX_UNROLL
    for (int i = 0; i < strip_width; ++i) {
      if (i < count) x.at[i] = read_element(from.data, from.format, i * from.column_stride);
    }
    return x;
  }

  IMBREX_DEVICE void store(AnyMatrix to, Strip x) const {
    if (to.data == nullptr) return;
    if (is_chunks(to)) return to.is_float() ? write_floats(to.data, x) : write_halves(to.data, to.format, x);
    IMBREX_NO_UNROLL
    for (int i = 0; i < count; ++i) {  // nothing waits for a store, so the code may as well be short
      write_element(to.data, to.format, i * to.column_stride, x.at[0]);
      x = make_lanes<strip_width>([&](int lane) { return x.at[(lane + 1) % strip_width]; });
    }
  }

  IMBREX_DEVICE bool is_chunks(AnyMatrix matrix) const {
    return count == strip_width && matrix.column_stride == 1 && is_aligned(matrix.data);
  }
};

template <class Tag>
IMBREX_DEVICE auto strip_pointer(const View& view, Index offset) {
  if constexpr (Tag::role == Role::position) {
    return Counter{static_cast<std::uint32_t>(offset), static_cast<std::uint32_t>(view.column_stride())};
  } else {
    return entered(view, offset);
  }
}

// Numbers the strips of a shape.
class Strips {
 public:
  // If neighbouring threads go `down` the rows, a transposed operand is read in whole lines too.
  Strips(const Shape& shape, bool down)
      : across_(ceil_div(shape.columns(), strip_width)),
        rows_(shape.rows()),
        count_(shape.batch() * rows_ * across_),
        down_(down) {}

  Grid grid() const { return grid_for(count_, map_threads); }

  template <class Visit>
  IMBREX_DEVICE void for_each(Visit visit) const {
    IMBREX_NO_UNROLL
    for (Index number = thread_in_grid(); number < count_; number += grid_threads()) visit(place(number));
  }

 private:
  IMBREX_DEVICE Place place(Index number) const {
    if (count_ == across_) return {0, 0, number * strip_width};
    const Index fast = down_ ? rows_ : across_, slow = down_ ? across_ : rows_;
    const Index inner = number % fast, outer = number / fast % slow;
    return {number / fast / slow, down_ ? inner : outer, (down_ ? outer : inner) * strip_width};
  }

  Index across_, rows_, count_;
  bool down_;
};

template <class Body>
struct MapKernel : KernelLimits<map_threads> {
  using Operands = typename Body::Operands;
  Body body;
  Work work;
  Strips strips;

  IMBREX_DEVICE void operator()() const { run(Operands{}, std::make_index_sequence<Operands::size>{}); }

  template <class... Tags, std::size_t... I>
  IMBREX_DEVICE void run(List<Tags...> tags, std::index_sequence<I...> /*numbers*/) const {
    const Body ready = seeded(body, work.seed);
    strips.for_each([&](Place place) {
      const auto offsets = offsets_of<sizeof...(I)>(work.shape, work.operands, place);
      map_elements(ready, tags, StripCursor::at(place.column, work.shape.columns()),
                   strip_pointer<Tags>(work.operands[I], offsets.at[I])...);
    });
  }
};

template <class Body>
void map(const Context& context, const Body& body, const Work& work) {
  bool transposes = false;
  for (const View& view : work.operands) transposes |= view.row_stride() == 1 && view.column_stride() > 1;
  const Strips strips(work.shape, transposes);
  launch(context, strips.grid(), MapKernel<Body>{{}, body, work, strips});
}

}  // namespace imbrex::tile::cuda
