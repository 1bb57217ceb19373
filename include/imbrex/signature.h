// Short compile errors for a kernel whose declaration does not fit its schedule.
#pragma once

#include "imbrex/compiled.h"
#include "imbrex/language.h"

namespace imbrex::signature {

using tile::Role;
using tile::Schedule;

constexpr bool takes(Schedule schedule, Role role) {
  if (role == Role::in || role == Role::out) return true;
  if (schedule == Schedule::rows) return role != Role::in_out && role != Role::tile;
  if (schedule == Schedule::grid) return role == Role::in_out || role == Role::tile;
  return role == Role::position || (schedule == Schedule::map && role == Role::in_out);
}

template <class Tag>
constexpr bool has_known_type(Schedule schedule) {
  constexpr Role role = Tag::role;
  const bool may_be_indices = role == Role::per_row || role == Role::per_row_out || role == Role::table ||
                              (role == Role::in && schedule == Schedule::grid);
  return role == Role::position || std::is_same_v<typename Tag::Element, float> ||
         (may_be_indices && std::is_same_v<typename Tag::Element, Index>);
}

// Fits any parameter.
struct Anything {
  template <class T, class = std::enable_if_t<std::is_arithmetic_v<T>>>
  operator T&() const;
};

template <class Tag>
using Argument = std::conditional_t<true, Anything&, Tag>;  // nvcc loses a pack that an alias does not use

template <class Tag, bool IsChosen>
using TemporaryIf = std::conditional_t<IsChosen && is_written(Tag::role), Anything, Anything&>;

template <class Body, std::size_t Chosen, class... Tags, std::size_t... I>
constexpr bool copies_output(List<Tags...> /*operands*/, std::index_sequence<I...> /*numbers*/) {
  constexpr bool is_output = ((I == Chosen && is_written(Tags::role)) || ...);
  return is_output && std::is_invocable_v<const Body&, TemporaryIf<Tags, I == Chosen>...>;
}

template <class Body, std::size_t... I>
constexpr bool copies_an_output(std::index_sequence<I...> numbers) {
  return (copies_output<Body, I>(typename Body::Operands{}, numbers) || ...);
}

template <class Body, class... Tags>
constexpr void check(List<Tags...> /*operands*/) {
  constexpr Schedule schedule = Body::schedule;
  constexpr int count = sizeof...(Tags);
  static_assert(std::is_trivially_copyable_v<Body> && sizeof(Body) <= max_body_bytes,
                "a kernel's members must be plain numbers, of 96 bytes at most");
  static_assert((takes(schedule, Tags::role) && ...), "this schedule does not take one of these kinds of operand");
  static_assert((has_known_type<Tags>(schedule) && ...),
                "an operand holds float (also for 16-bit tensors), or Index if it is a PerRow, a PerRowOut, a Table or "
                "a grid's In");
  if constexpr (schedule == Schedule::attention) {
    static_assert(!tile::draws<Body>, "a score modifier cannot draw random numbers: use dropout_p");
  } else if constexpr (schedule == Schedule::grid) {
    static_assert((tile::is_tensor(Tags::role) + ...) <= tile::max_arrays, "a grid kernel takes 8 tensors at most");
    static_assert(std::is_invocable_v<const Body&, tile::Tiles, Argument<Tags>...>,
                  "operator() must be const, and take Tiles and then one parameter for each operand");
  } else {
    static_assert(count <= tile::max_operands, "a kernel takes 12 operands at most");
    static_assert(schedule != Schedule::gemm || count <= tile::max_epilogue_operands,
                  "an epilogue takes 5 operands at most");
    static_assert(std::is_invocable_v<const Body&, Argument<Tags>...>,
                  "operator() must be const, and take one parameter for each operand, after an epilogue's product");
    if constexpr (schedule == Schedule::rows) {
      static_assert(((Tags::role == Role::in) || ...) || ((Tags::role == Role::out) || ...),
                    "a rows kernel needs an In or an Out, which gives the rows their length");
    } else {
      constexpr Role roles[] = {Tags::role...};
      static_assert(is_written(roles[count - 1]), "the last operand must be an output");
      static_assert(!copies_an_output<Body>(std::index_sequence_for<Tags...>{}),
                    "operator() must take each output by reference, as auto&");
    }
  }
}

}  // namespace imbrex::signature
