// Lazy expressions over one row. Nothing is computed until a statement of row.h makes a pass.
//
// An expression has a `walk`, the target's way through the row, and `at(cursor)`, its lanes at one
// of that walk's stops. Whatever is not an expression is constant along the row.
#pragma once

#include <type_traits>

#include "imbrex/tile/math.h"

namespace imbrex::tile {

struct Expression {};

template <class T>
constexpr bool is_expression = std::is_base_of_v<Expression, T>;

template <class... Arguments>
using IfAnyExpression = std::enable_if_t<(is_expression<Arguments> || ...), int>;

template <class T, class Cursor>
IMBREX_KERNEL auto lanes_at(const T& argument, Cursor cursor) {
  if constexpr (is_expression<T>) {
    return argument.at(cursor);
  } else if constexpr (std::is_same_v<T, float>) {
    return typename Cursor::Floats(argument);
  } else {
    return argument;
  }
}

template <class First, class... Rest>
IMBREX_KERNEL auto walk_of(const First& first, const Rest&... rest) {
  if constexpr (is_expression<First>) {
    return first.walk;
  } else {
    return walk_of(rest...);
  }
}

template <class Walk, class Evaluate>
struct Computed : Expression {
  Walk walk;
  Evaluate evaluate;

  template <class Cursor>
  IMBREX_KERNEL auto at(Cursor cursor) const {
    return evaluate(cursor);
  }
};

// The expression whose lanes are `function` of the arguments' lanes.
template <class Function, class... Arguments>
IMBREX_KERNEL auto elementwise(Function function, Arguments... arguments) {
  const auto walk = walk_of(arguments...);
  const auto evaluate = [=](auto cursor) { return function(lanes_at(arguments, cursor)...); };
  return Computed<decltype(walk), decltype(evaluate)>{{}, walk, evaluate};
}

#define IMBREX_LAZY_OPERATOR(symbol)                                     \
  template <class A, class B, IfAnyExpression<A, B> = 0>                 \
  IMBREX_KERNEL auto operator symbol(A a, B b) {                         \
    return elementwise([](auto x, auto y) { return x symbol y; }, a, b); \
  }
IMBREX_LAZY_OPERATOR(+)
IMBREX_LAZY_OPERATOR(-)
IMBREX_LAZY_OPERATOR(*)
IMBREX_LAZY_OPERATOR(==)
IMBREX_LAZY_OPERATOR(>)
#undef IMBREX_LAZY_OPERATOR

template <class A, IfAnyExpression<A> = 0>
IMBREX_KERNEL auto exp(A a) {
  return elementwise([](auto x) { return exp(x); }, a);
}

template <class A, class B, class C, IfAnyExpression<A, B, C> = 0>
IMBREX_KERNEL auto fma(A a, B b, C c) {
  return elementwise([](auto x, auto y, auto z) { return fma(x, y, z); }, a, b, c);
}

template <class A, class B, class C, IfAnyExpression<A, B, C> = 0>
IMBREX_KERNEL auto where(A condition, B yes, C no) {
  return elementwise([](auto x, auto y, auto z) { return where(x, y, z); }, condition, yes, no);
}

}  // namespace imbrex::tile
