// Lazy expressions over one row. Nothing is computed until a statement of row.h makes a pass.
//
// An expression has a `walk`, the target's way through the row, and `at(cursor)`, its lanes at one
// of that walk's stops. Whatever is not an expression is constant along the row.
#pragma once

#include <type_traits>

#include "imbrex/tile/functions.h"

namespace imbrex::tile {

struct Expression {};

// Over several rows. tile.h gives these the same operators.
struct TileExpression : Expression {};

template <class T>
constexpr bool is_expression = std::is_base_of_v<Expression, T>;

template <class T>
constexpr bool is_tile = std::is_base_of_v<TileExpression, T>;

template <class... Arguments>
using IfAnyExpression = std::enable_if_t<(is_expression<Arguments> || ...), int>;

template <class T, class Cursor>
IMBREX_KERNEL auto lanes_at(const T& argument, [[maybe_unused]] Cursor cursor) {
  if constexpr (is_expression<T>) {
    return argument.at(cursor);
  } else if constexpr (std::is_floating_point_v<T>) {
    return typename Cursor::Floats(static_cast<float>(argument));
  } else {
    return argument;
  }
}

template <class First, class... Rest>
IMBREX_KERNEL auto walk_of([[maybe_unused]] const First& first, [[maybe_unused]] const Rest&... rest) {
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

template <class Function, class... Lanes>
IMBREX_KERNEL auto apply_to_lanes(const Function& function, Lanes... lanes) {
  static_assert(std::is_invocable_v<Function, Lanes...>,
                "this expression mixes floats, integers and conditions: convert with cast<float> or where");
  return function(lanes...);
}

// The expression whose lanes are `function` of the arguments' lanes.
template <class Function, class... Arguments>
IMBREX_KERNEL auto elementwise(Function function, Arguments... arguments) {
  if constexpr ((is_tile<Arguments> || ...)) {
    return elementwise_by_rows(function, arguments...);
  } else if constexpr ((is_expression<Arguments> || ...)) {
    const auto walk = walk_of(arguments...);
    const auto evaluate = [=](auto cursor) { return apply_to_lanes(function, lanes_at(arguments, cursor)...); };
    return Computed<decltype(walk), decltype(evaluate)>{{}, walk, evaluate};
  } else {
    return apply_to_lanes(function, arguments...);
  }
}

#define IMBREX_LAZY(Name, call)                                         \
  struct Lazy##Name {                                                   \
    template <class... Lanes>                                           \
    IMBREX_KERNEL auto operator()(Lanes... x) const -> decltype(call) { \
      return call;                                                      \
    }                                                                   \
  };

#define IMBREX_LAZY_OPERATOR(Name, symbol)               \
  IMBREX_LAZY(Name, (... symbol x))                      \
  template <class A, class B, IfAnyExpression<A, B> = 0> \
  IMBREX_KERNEL auto operator symbol(A a, B b) {         \
    return elementwise(Lazy##Name{}, a, b);              \
  }
IMBREX_LAZY_OPERATOR(Sum, +)
IMBREX_LAZY_OPERATOR(Difference, -)
IMBREX_LAZY_OPERATOR(Product, *)
IMBREX_LAZY_OPERATOR(Quotient, /)
IMBREX_LAZY_OPERATOR(Equal, ==)
IMBREX_LAZY_OPERATOR(Unequal, !=)
IMBREX_LAZY_OPERATOR(Less, <)
IMBREX_LAZY_OPERATOR(AtMost, <=)
IMBREX_LAZY_OPERATOR(Greater, >)
IMBREX_LAZY_OPERATOR(AtLeast, >=)
IMBREX_LAZY_OPERATOR(Both, &&)
IMBREX_LAZY_OPERATOR(Either, ||)
IMBREX_LAZY_OPERATOR(BitAnd, &)
IMBREX_LAZY_OPERATOR(BitOr, |)
IMBREX_LAZY_OPERATOR(BitXor, ^)
IMBREX_LAZY_OPERATOR(Raised, <<)
IMBREX_LAZY_OPERATOR(Lowered, >>)
#undef IMBREX_LAZY_OPERATOR

#define IMBREX_LAZY_FUNCTION(Name, name)                           \
  IMBREX_LAZY(Name, name(x...))                                    \
  template <class... Arguments, IfAnyExpression<Arguments...> = 0> \
  IMBREX_KERNEL auto name(Arguments... arguments) {                \
    return elementwise(Lazy##Name{}, arguments...);                \
  }
IMBREX_LAZY_FUNCTION(Abs, abs)
IMBREX_LAZY_FUNCTION(Clamp, clamp)
IMBREX_LAZY_FUNCTION(Cos, cos)
IMBREX_LAZY_FUNCTION(Erf, erf)
IMBREX_LAZY_FUNCTION(Exp, exp)
IMBREX_LAZY_FUNCTION(Expm1, expm1)
IMBREX_LAZY_FUNCTION(Floor, floor)
IMBREX_LAZY_FUNCTION(Fma, fma)
IMBREX_LAZY_FUNCTION(Log, log)
IMBREX_LAZY_FUNCTION(Log1p, log1p)
IMBREX_LAZY_FUNCTION(Max, max)
IMBREX_LAZY_FUNCTION(Min, min)
IMBREX_LAZY_FUNCTION(Pow, pow)
IMBREX_LAZY_FUNCTION(Rsqrt, rsqrt)
IMBREX_LAZY_FUNCTION(Sigmoid, sigmoid)
IMBREX_LAZY_FUNCTION(Sin, sin)
IMBREX_LAZY_FUNCTION(Sqrt, sqrt)
IMBREX_LAZY_FUNCTION(Tanh, tanh)
IMBREX_LAZY_FUNCTION(Where, where)
#undef IMBREX_LAZY_FUNCTION
#undef IMBREX_LAZY

template <class A, IfAnyExpression<A> = 0>
IMBREX_KERNEL auto operator-(A a) {
  return elementwise([](auto x) { return -x; }, a);
}

template <class A, IfAnyExpression<A> = 0>
IMBREX_KERNEL auto operator!(A a) {
  return elementwise([](auto x) { return !x; }, a);
}

template <class To, class A>
IMBREX_KERNEL auto cast(A a) {
  return elementwise([](auto x) { return cast_lanes<To>(x); }, a);
}

}  // namespace imbrex::tile
