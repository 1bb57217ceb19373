// Runs a user's kernel from C++. nvcc compiles it for a GPU, IMBREX_CHECKED for the `checked` target, and otherwise
// it is for the CPU, with the vectors that the compiler's flags allow.
#pragma once

#include <new>
#include <tuple>

#include "imbrex/kernels/attention.h"
#include "imbrex/signature.h"

// Each branch says which schedules run `Body`.
#if defined(IMBREX_SCHEDULES)
#include IMBREX_SCHEDULES
#elif defined(__CUDACC__)
#include "imbrex/tile/cuda/schedules.cuh"
namespace imbrex {
template <class Body>
using SchedulesOf = tile::cuda::Schedules<List<Body>>;
constexpr bool compiles_for_device = true;
}  // namespace imbrex
#elif defined(IMBREX_CHECKED)
#include "imbrex/tile/checked/schedules.h"
namespace imbrex {
template <class Body>
using SchedulesOf = tile::checked::Schedules;
constexpr bool compiles_for_device = false;
}  // namespace imbrex
#else
#include "imbrex/tile/cpu/schedules.h"
namespace imbrex {
template <class Body>
using SchedulesOf = tile::cpu::Schedules<cpu_drivers>;
constexpr bool compiles_for_device = false;
}  // namespace imbrex
#endif

namespace imbrex {
namespace detail {

// A grid kernel's `tiles` sees only sizes and strides.
struct NoProgram {};

template <class Tag>
auto array_if_any([[maybe_unused]] const tile::GridOperand*& next) {
  if constexpr (Tag::role == tile::Role::tile) {
    return std::tuple<>();
  } else {
    const tile::GridOperand* array = next++;
    return std::tuple(tile::Array<NoProgram, Tag>{{}, array, max_rank - array->rank});
  }
}

template <class Body, class... Tags>
tile::Tiles tiles_of(const Body& body, List<Tags...> /*operands*/, const tile::GridOperand* next) {
  const std::tuple<decltype(array_if_any<Tags>(next))...> arrays{array_if_any<Tags>(next)...};
  return std::apply([&](auto... all) { return body.tiles(all...); },
                    std::apply([](auto... each) { return std::tuple_cat(each...); }, arrays));
}

template <class Body, class Work, void (*Schedule)(const Context&, const Body&, const Work&)>
void launch(const Context& context, const void* body, const Work& work) {
  Schedule(context, *static_cast<const Body*>(body), work);
}

template <class Modifier, class Work,
          void (*Schedule)(const Context&, const kernels::ModifiedAttention<Modifier>&, const Work&)>
void attend(const Context& context, const void* modifier, const kernels::Attention<float>& plain, const Work& work) {
  Schedule(context, {plain, *static_cast<const Modifier*>(modifier)}, work);
}

template <class Body, class... Tags>
CompiledKernel compile(List<Tags...> operands) {
  using tile::Schedule;
  using On = SchedulesOf<Body>;
  signature::check<Body>(operands);
  static tile::Role roles[tile::max_operands];
  static bool are_indices[tile::max_operands];
  CompiledKernel kernel{Body::schedule, compiles_for_device, tile::draws<Body>, {roles}, {are_indices}};
  [[maybe_unused]] const auto add = [&](tile::Role role, bool is_index) {
    if (role == tile::Role::tile) return;
    roles[kernel.roles.count++] = role;
    are_indices[kernel.are_indices.count++] = is_index;
  };
  (add(Tags::role, std::is_same_v<typename Tags::Element, Index>), ...);
  if constexpr (Body::schedule == Schedule::map) {
    kernel.map_or_rows = launch<Body, tile::Work, On::template map<Body>>;
  } else if constexpr (Body::schedule == Schedule::rows) {
    kernel.map_or_rows = launch<Body, tile::Work, On::template rows<Body>>;
  } else if constexpr (Body::schedule == Schedule::gemm) {
    kernel.gemm = launch<Body, tile::GemmWork, On::template gemm<Body>>;
  } else if constexpr (Body::schedule == Schedule::attention) {
    using Modified = kernels::ModifiedAttention<Body>;
    kernel.attention = attend<Body, tile::AttentionWork, On::template attention<Modified>>;
    kernel.attention_backward = attend<Body, tile::AttentionBackwardWork, On::template attention_backward<Modified>>;
  } else {
    kernel.grid = launch<Body, tile::GridWork, On::template grid<Body>>;
    kernel.tiles = [](const void* body, const tile::GridWork& work) {
      return tiles_of(*static_cast<const Body*>(body), List<Tags...>{}, work.arrays);
    };
  }
  return kernel;
}

}  // namespace detail

// Prepares a body for `run`, or as the modifier of an ops::Attention. Error messages call it `name`.
template <class Body>
BoundKernel bind(const Body& body, const char* name = "kernel") {
  static const CompiledKernel kernel = detail::compile<Body>(typename Body::Operands{});
  BoundKernel bound{&kernel, name};
  new (bound.body) Body(body);
  return bound;
}

}  // namespace imbrex
