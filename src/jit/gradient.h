// The backward pass of a user's `Map`, as another `Map`. It runs the body on dual numbers, once for each wanted input.
#pragma once

#include <utility>

#include "imbrex/kernel.h"
#include "imbrex/tile/dual.h"

namespace imbrex::jit {
namespace detail {

using tile::Dual;
using tile::Role;
using tile::where;

template <std::size_t Number, class First, class... Rest>
IMBREX_KERNEL auto& nth(First& first, Rest&... rest) {
  if constexpr (Number == 0) {
    return first;
  } else {
    return nth<Number - 1>(rest...);
  }
}

// What the body gets for an operand. Only the input that it is differentiated by has a slope.
template <class Tag, bool IsVariable, class V>
IMBREX_KERNEL auto lift(V operand) {
  if constexpr (Tag::role == Role::position) {
    return operand;
  } else {
    return Dual<V>(Tag::role == Role::out ? V(0.F) : operand, V(IsVariable ? 1.F : 0.F));
  }
}

// One operand, as the body sees it and as the backward pass got it: for an output, that is its gradient.
template <class Tag, class Lifted, class V>
struct Slot {
  Lifted lifted;
  V given;

  // An output that is unused, or does not depend on the input, adds nothing even if the other factor is infinite.
  template <class Sum>
  IMBREX_KERNEL void add_to(Sum& gradient) const {
    if constexpr (Tag::role == Role::out)
      gradient = gradient + where(given == 0.F || lifted.slope == 0.F, V(0.F), given * lifted.slope);
  }
};

template <class Sum, class Body, class... Slots>
IMBREX_KERNEL Sum vector_jacobian_product(const Body& body, Slots... slots) {
  body(slots.lifted...);
  Sum gradient(0.F);
  (slots.add_to(gradient), ...);
  return gradient;
}

// It has a `reseed`, which is what a schedule looks for, only if the body has.
template <class Body, bool = tile::draws<Body>>
struct Wrapped {
  Body body;
};

template <class Body>
struct Wrapped<Body, true> {
  Body body;

  IMBREX_KERNEL void reseed(std::uint64_t seed) { body.reseed(seed); }
};

template <std::size_t>
struct GradientOf {
  using Tag = tile::Out<float>;
};

template <class Body, class Tags, class Numbers, class Wanted>
struct Backward;

template <class Body, class... Tags, std::size_t... Number, std::size_t... Wanted>
struct Backward<Body, List<Tags...>, std::index_sequence<Number...>, std::index_sequence<Wanted...>> : Wrapped<Body> {
  static constexpr std::size_t count = sizeof...(Tags);
  static constexpr bool is_full = count == tile::max_operands;
  static constexpr std::size_t first_result = is_full ? count - 1 : count;

  static constexpr tile::Schedule schedule = tile::Schedule::map;
  using Given = List<std::conditional_t<Number == first_result, tile::InOut<float>,
                                        std::conditional_t<Tags::role == Role::out, tile::In<float>, Tags>>...>;
  using Operands = Joined<Given, std::conditional_t<is_full, List<>, List<typename GradientOf<Wanted>::Tag...>>>;

  template <class... Values>
  IMBREX_KERNEL void operator()(Values&... operands) const {
    write<first_result, Wanted...>(operands...);
  }

  template <std::size_t Result, std::size_t Variable, std::size_t... Others, class... Values>
  IMBREX_KERNEL void write(Values&... operands) const {
    auto& result = nth<Result>(operands...);
    result = vector_jacobian_product<std::decay_t<decltype(result)>>(
        this->body, slot < Tags, Number == Variable > (nth<Number>(operands...))...);
    if constexpr (sizeof...(Others) > 0) write<Result + 1, Others...>(operands...);
  }

  template <class Tag, bool IsVariable, class V>
  IMBREX_KERNEL static auto slot(V given) {
    const auto lifted = lift<Tag, IsVariable>(given);
    return Slot<Tag, std::decay_t<decltype(lifted)>, V>{lifted, given};
  }
};

}  // namespace detail

// Its operands are the body's, with each output's gradient in that output's place, and then the gradients of the
// operands whose numbers are `Wanted`. If there is no room for more operands, a single gradient overwrites the last.
template <std::size_t... Wanted, class Body>
auto backward_of(const Body& body) {
  using Operands = typename Body::Operands;
  using Numbers = std::make_index_sequence<Operands::size>;
  return detail::Backward<Body, Operands, Numbers, std::index_sequence<Wanted...>>{{body}};
}

}  // namespace imbrex::jit
