// Calls a `map` body on one cursor's worth of elements. The target supplies the cursor.
#pragma once

#include <type_traits>

#include "imbrex/tile/operands.h"

namespace imbrex::tile {

// Stands in for the pointer of a Position operand.
struct Counter {
  std::uint32_t first, step;
};

// The same, from a different start in each lane.
template <class Bits>
struct LanesCounter {
  Bits first;
  std::uint32_t step;

  Bits at(Index column) const { return first + static_cast<std::uint32_t>(column) * step; }
};

namespace detail {

template <class Tag, class Cursor, class Pointer>
IMBREX_KERNEL auto fetch(Cursor cursor, Pointer pointer) {
  if constexpr (Tag::role == Role::out) {
    return typename Cursor::Floats(0.F);
  } else {
    return cursor.load(pointer);
  }
}

template <class Tag, class Cursor, class Pointer, class Value>
IMBREX_KERNEL void commit(Cursor cursor, Pointer pointer, Value value) {
  if constexpr (Tag::role == Role::out || Tag::role == Role::in_out) cursor.store(pointer, value);
}

template <class Tag, class Pointer, class Value>
struct Slot {
  Pointer pointer;
  Value value;
};

template <class Body, class Cursor, class... Tags, class... Pointers, class... Values>
IMBREX_KERNEL void call(const Body& body, Cursor cursor, Slot<Tags, Pointers, Values>... slots) {
  body(slots.value...);
  (commit<Tags>(cursor, slots.pointer, slots.value), ...);
}

}  // namespace detail

// Every input is read before any output is written, so an output may be an input's memory.
template <class Body, class... Tags, class Cursor, class... Pointers>
IMBREX_KERNEL void map_elements(const Body& body, List<Tags...> /*operands*/, Cursor cursor, Pointers... pointers) {
  detail::call(body, cursor,
               detail::Slot<Tags, Pointers, decltype(detail::fetch<Tags>(cursor, pointers))>{
                   pointers, detail::fetch<Tags>(cursor, pointers)}...);
}

}  // namespace imbrex::tile
