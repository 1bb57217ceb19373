// Rows, and the statements of a `rows` body. Each `store`, `keep` or reduction is one pass.
//
// A target supplies the Walk:
//   length                       the number of columns
//   each(visit)                  calls visit(cursor) along the row
//   reduce(fold, expressions...) one Totals of per-row values, known to every lane that shares the row
//   scan(pointer, expression)    stores the running sums
//   gather(pointer, columns)     the elements at each lane's column, or zero beyond the row
//   can_keep                     whether Scratch operands have memory behind them
// and a Cursor with load(pointer) and store(pointer, lanes), for pointer types of its choice.
#pragma once

#include "imbrex/tile/element.h"
#include "imbrex/tile/expression.h"

namespace imbrex::tile {

template <class Value, class Cursor>
IMBREX_KERNEL typename Cursor::Floats stored_lanes(const Value& value, Cursor cursor) {
  static_assert(std::is_convertible_v<decltype(lanes_at(value, cursor)), typename Cursor::Floats>,
                "only floats can be stored: convert with cast<float> or where");
  return lanes_at(value, cursor);
}

// As an expression it stores its value and passes it on, so that one pass can store and reduce.
template <class Walk, class Pointer, class Value>
struct Assignment : Expression {
  Walk walk;
  Pointer pointer;
  Value value;

  template <class Cursor>
  IMBREX_KERNEL auto at(Cursor cursor) const {
    const auto lanes = stored_lanes(value, cursor);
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
IMBREX_KERNEL auto columns_of(E value) {
  if constexpr (is_tile<E>) {
    return columns_of_tile(value);
  } else {
    return make_row(value.walk, Counter{0, 1});
  }
}

namespace detail {

template <class Cursor, class... Pointers, class... Values>
IMBREX_KERNEL void store_all(Cursor cursor, Slot<void, Pointers, Values>... slots) {
  (cursor.store(slots.pointer, slots.value), ...);
}

template <class Cursor, class A>
IMBREX_KERNEL auto pending(Cursor cursor, const A& assignment) {
  const auto lanes = stored_lanes(assignment.value, cursor);
  return Slot<void, decltype(assignment.pointer), decltype(lanes)>{assignment.pointer, lanes};
}

}  // namespace detail

// All right-hand sides are computed first. They see the old values, and what they share is computed once.
template <class... Assignments>
IMBREX_KERNEL void store(Assignments... assignments) {
  static_assert((is_expression<Assignments> && ...), "store takes assignments, as in store(y = x)");
  if constexpr ((is_tile<Assignments> || ...)) {
    store_by_rows(assignments...);
  } else {
    walk_of(assignments...).each([&](auto cursor) {
      detail::store_all(cursor, detail::pending(cursor, assignments)...);
    });
  }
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

// Each element of `to` becomes the sum of `value` up to its own column.
template <class To, class E>
IMBREX_KERNEL void cumsum(To to, E value) {
  if constexpr (is_tile<To>) {
    cumsum_by_rows(to, value);
  } else {
    to.walk.scan(to.pointer, value);
  }
}

// The elements of a row in memory, at the given columns.
template <class Walk, class Pointer, class Columns>
IMBREX_KERNEL auto gather(Row<Walk, Pointer> row, Columns columns) {
  return elementwise([=](auto lanes) { return row.walk.gather(row.pointer, lanes); }, columns);
}

}  // namespace imbrex::tile
