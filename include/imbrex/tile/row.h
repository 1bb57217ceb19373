// Rows, and the statements of a `rows` body. Each `store`, `keep` or reduction is one pass.
//
// A target supplies the Walk:
//   length                       the number of columns
//   each(visit)                  calls visit(cursor) along the row
//   reduce(fold, expressions...) one Totals of per-row values, known to every lane that shares the row
//   can_keep                     whether Scratch operands have memory behind them
// and a Cursor with load(pointer) and store(pointer, lanes), for pointer types of its choice.
#pragma once

#include "imbrex/tile/element.h"
#include "imbrex/tile/expression.h"

namespace imbrex::tile {

// As an expression it stores its value and passes it on, so that one pass can store and reduce.
template <class Walk, class Pointer, class Value>
struct Assignment : Expression {
  Walk walk;
  Pointer pointer;
  Value value;

  template <class Cursor>
  IMBREX_KERNEL auto at(Cursor cursor) const {
    const auto lanes = lanes_at(value, cursor);
    cursor.store(pointer, lanes);
    return lanes;
  }
};

template <class Walk, class Pointer>
struct Row : Expression {
  Walk walk;
  Pointer pointer;

  IMBREX_KERNEL Row(Walk walk, Pointer pointer) : walk(walk), pointer(pointer) {}
  Row(const Row&) = default;

  template <class Cursor>
  IMBREX_KERNEL auto at(Cursor cursor) const {
    return cursor.load(pointer);
  }

  IMBREX_KERNEL auto operator[](Index column) const { return pointer[column]; }

  // NOLINTBEGIN(misc-unconventional-assign-operator, cert-oop54-cpp): these describe a store, and make none
  template <class Value>
  [[nodiscard]] IMBREX_KERNEL auto operator=(Value value) const {
    return Assignment<Walk, Pointer, Value>{{}, walk, pointer, value};
  }
  [[nodiscard]] IMBREX_KERNEL auto operator=(const Row& other) const { return operator= <Row>(other); }
  // NOLINTEND(misc-unconventional-assign-operator, cert-oop54-cpp)

  template <class Value>
  [[nodiscard]] IMBREX_KERNEL auto operator+=(Value value) const {
    return *this = *this + value;
  }
};

template <class Walk, class Pointer>
IMBREX_KERNEL Row<Walk, Pointer> make_row(Walk walk, Pointer pointer) {
  return {walk, pointer};
}

template <class Walk, class T>
struct TableRows {
  Walk walk;
  const T* data;
  Index stride;

  IMBREX_KERNEL auto operator[](Index row) const { return make_row(walk, data + row * stride); }
};

// An output that can also be read back. It must not be absent.
template <class Walk, class Pointer>
IMBREX_KERNEL auto readable(Row<Walk, Pointer> out) {
  if constexpr (std::is_pointer_v<Pointer>) {
    return out;
  } else {
    return make_row(out.walk, out.pointer.data);
  }
}

// Each element's column number.
template <class E>
IMBREX_KERNEL auto columns_of(E row) {
  return make_row(row.walk, Counter{0, 1});
}

namespace detail {

template <class Cursor, class... Pointers, class... Values>
IMBREX_KERNEL void store_all(Cursor cursor, Slot<void, Pointers, Values>... slots) {
  (cursor.store(slots.pointer, slots.value), ...);
}

template <class Cursor, class A>
IMBREX_KERNEL auto pending(Cursor cursor, const A& assignment) {
  const auto lanes = lanes_at(assignment.value, cursor);
  return Slot<void, decltype(assignment.pointer), decltype(lanes)>{assignment.pointer, lanes};
}

}  // namespace detail

// All right-hand sides are computed first. They see the old values, and what they share is computed once.
template <class... Assignments>
IMBREX_KERNEL void store(Assignments... assignments) {
  walk_of(assignments...).each([&](auto cursor) {
    detail::store_all(cursor, detail::pending(cursor, assignments)...);
  });
}

// Holds a costly value between passes, where the target has room for it.
template <class Slot, class E>
IMBREX_KERNEL auto keep(Slot scratch, E value) {
  if constexpr (decltype(scratch.walk)::can_keep) {
    store(scratch = value);
    return scratch;
  } else {
    return value;
  }
}

template <class T, int Count>
struct Totals {
  T values[Count];
};

struct SumFold {
  static constexpr float identity = 0.F;
  template <class V>
  IMBREX_KERNEL V operator()(V total, V next) const {
    return total + next;
  }
};

// Passes over NaN, which a softmax meets again in its sum.
struct MaxFold {
  static constexpr float identity = -infinity;
  template <class V>
  IMBREX_KERNEL V operator()(V total, V next) const {
    return max(next, total);
  }
};

template <class E>
IMBREX_KERNEL auto row_sum(E value) {
  return value.walk.reduce(SumFold{}, value).values[0];
}

template <class E>
IMBREX_KERNEL auto row_max(E value) {
  return value.walk.reduce(MaxFold{}, value).values[0];
}

template <class E>
IMBREX_KERNEL float row_length(E value) {
  return static_cast<float>(value.walk.length);
}

template <class E>
IMBREX_KERNEL float row_mean(E value) {
  return row_sum(value) / row_length(value);
}

template <class A, class B>
IMBREX_KERNEL Pair<float> row_means(A a, B b) {
  const auto totals = a.walk.reduce(SumFold{}, a, b);
  return {totals.values[0] / row_length(a), totals.values[1] / row_length(a)};
}

}  // namespace imbrex::tile
