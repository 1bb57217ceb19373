// Loads and stores of one line of a block, and atomics, for any target's Program.
#pragma once

#include "jit/triton/math.h"
#include "jit/triton/program.h"

namespace imbrex::triton {

// It saturates, since a bound may be the largest integer, to mean that there is none.
inline i64 difference(i64 a, i64 b) {
  i64 exact = 0;
  if (!__builtin_sub_overflow(a, b, &exact)) return exact;
  return a > b ? std::numeric_limits<i64>::max() : std::numeric_limits<i64>::min();
}

// The positions of a line that its mask may let through. Each method narrows it by one comparison.
struct Range {
  int begin, end;

  int clamped(i64 limit) const { return static_cast<int>(minimum<i64>(maximum<i64>(limit, begin), end)); }
  Range below(i64 limit) const { return {begin, clamped(limit)}; }
  Range from(i64 limit) const { return {clamped(limit), end}; }
  Range up_to(i64 limit) const { return below(minimum<i64>(limit, end) + 1); }
  Range above(i64 limit) const { return from(minimum<i64>(limit, end) + 1); }
  Range when(bool condition) const { return {begin, condition ? end : begin}; }

  template <class Test>
  bool all(Test test) const {
    int failures = 0;
    for (int j = begin; j < end; ++j) failures += !test(j);
    return failures == 0;
  }
};

// Addresses that were proved to be evenly spaced.
template <class T, class Stride>
struct Strided {
  T* start;
  Stride stride;

  T* at(int j) const { return start + Index{j} * stride; }
  static bool is_strided(Range /*live*/) { return true; }
};

using UnitStride = std::integral_constant<Index, 1>;

template <class T>
Strided<T, UnitStride> contiguous(T* start) {
  return {start, {}};
}

template <class T>
Strided<T, Index> strided(T* start, Index stride) {
  return {start, stride};
}

// Any others. They often turn out to be adjacent, as `columns % n` is, which one pass over the offsets shows.
template <class Base, class Offset>
struct Indexed {
  Base base;
  Offset offset;
  bool is_a_run;  // The offsets of the block's lines are known to count up by one, unless they overflow.
  static constexpr UnitStride stride = {};

  auto* at(int j) const { return base + offset(j); }

  bool is_strided(Range live) const {
    const auto first = offset(live.begin);
    return at(live.end - 1) - at(live.begin) == live.end - 1 - live.begin &&
           (is_a_run || live.all([&](int j) { return offset(j) == first + (j - live.begin); }));
  }
};

template <class Base, class Offset>
Indexed<Base, Offset> indexed(Base base, Offset offset, bool is_a_run = false) {
  return {base, offset, is_a_run};
}

// Tests once the part of the offsets that all the lines of a block share.
template <int Length, class Offset>
IMBREX_WHOLE_LOOP bool counts_up(Offset offset) {
  return Range{0, Length}.all([&, first = offset(0)](int j) { return offset(j) == first + j; });
}

struct AllLive {
  bool operator()(int /*j*/) const { return true; }
};

template <int Length, class Program, class T, class Address, class IsLive = AllLive>
IMBREX_WHOLE_LOOP void load(Program& program, T* to, Address from, Range live, T other, IsLive is_live = {}) {
  if (live.end - live.begin == Length && from.is_strided(live) && live.all(is_live))  // The copy then has no loop.
    return program.read(to, from.at(0), from.stride, Length);
  for (int j = 0; j < live.begin; ++j) to[j] = other;
  for (int j = live.end; j < Length; ++j) to[j] = other;
  if (live.begin == live.end) return;
  if (from.is_strided(live) && live.all(is_live))
    return program.read(to + live.begin, from.at(live.begin), from.stride, live.end - live.begin);
  IMBREX_INDEPENDENT
  for (int j = live.begin; j < live.end; ++j) to[j] = is_live(j) ? program.gather(from.at(j)) : other;
}

// Reads a line that nothing overwrites while it is needed. It is copied only if it is not all there in one piece.
template <int Length, class Program, class T, class Address, class IsLive = AllLive>
IMBREX_WHOLE_LOOP const T* view(Program& program, T* copy, Address from, Range live, T other, IsLive is_live = {}) {
  if (live.end - live.begin == Length && from.stride == 1 && from.is_strided(live) && live.all(is_live))
    return from.at(0);
  load<Length>(program, copy, from, live, other, is_live);
  return copy;
}

// Computes whole windows of `value`, so that its loop has no remainder, and none that is all outside the range.
template <int Length, class Program, class Address, class Value, class IsLive = AllLive>
IMBREX_WHOLE_LOOP void store(Program& program, Address to, Range live, Value value, IsLive is_live = {}) {
  constexpr int window = Length < Program::window ? Length : Program::window;
  if (live.begin == live.end) return;
  const bool is_strided = to.is_strided(live) && live.all(is_live);
  for (int first = live.begin / window * window; first < live.end; first += window) {
    const int begin = maximum(first, live.begin), end = minimum(first + window, live.end);
    const bool is_direct = Program::reaches_memory && is_strided && to.stride == 1 && end - begin == window;
    alignas(64) std::remove_pointer_t<decltype(to.at(0))> values[window];
    auto* results = is_direct ? to.at(first) : values;
    program.fetch_ahead(window);
    IMBREX_INDEPENDENT
    for (int j = 0; j < window; ++j) results[j] = value(first + j);
    if (is_direct) continue;
    if (is_strided) {
      program.write(to.at(begin), to.stride, values + (begin - first), end - begin);
      continue;
    }
    for (int j = begin; j < end; ++j) {
      if (is_live(j)) program.write(to.at(j), values[j - first]);
    }
  }
}

template <class T>
T sum(T a, T b) {
  if constexpr (std::is_enum_v<T>) {
    return to<T>(to<f32>(a) + to<f32>(b));
  } else {
    return static_cast<T>(a + b);
  }
}

// Each returns the value that was there.
#define IMBREX_ATOMIC(name, updated)                                                        \
  template <class Program, class T>                                                         \
  T atomic_##name(Program& program, Order order, T* at, T x) {                              \
    return program.update(at, order, [x]([[maybe_unused]] T old) -> T { return updated; }); \
  }
IMBREX_ATOMIC(add, sum(old, x))
IMBREX_ATOMIC(and, (old & x))
IMBREX_ATOMIC(or, old | x)
IMBREX_ATOMIC(xor, old ^ x)
IMBREX_ATOMIC(max, maximum(old, x))
IMBREX_ATOMIC(min, minimum(old, x))
IMBREX_ATOMIC(umax, maximum<Bits<T>>(old, x))
IMBREX_ATOMIC(umin, minimum<Bits<T>>(old, x))
IMBREX_ATOMIC(exchange, x)
IMBREX_ATOMIC(store, x)
#undef IMBREX_ATOMIC

template <class Program, class T>
T atomic_cas(Program& program, Order order, T* at, T expected, T x) {
  return program.update(at, order,
                        [=](T old) { return bitcast<Bits<T>>(old) == bitcast<Bits<T>>(expected) ? x : old; });
}

template <class Program, class T>
T atomic_load(Program& program, Order order, T* at) {
  return program.observe(at, order);
}

// Whether `expected` appeared in time.
template <class Program, class T>
bool atomic_poll(Program& program, Order order, T* at, T expected, u64 nanoseconds = ~u64{0}) {
  const u64 start = program.library().monotonic_nanoseconds();
  while (program.observe(at, order) != expected) {
    if (program.library().monotonic_nanoseconds() - start >= nanoseconds) return false;
  }
  return true;
}

}  // namespace imbrex::triton
