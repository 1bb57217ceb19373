// Instantiates every kernel and all the shared headers, for the GCC 7 that Sunway's compiler is.
#include "imbrex/kernels/catalogue.h"
#include "imbrex/tile/context.h"
#include "imbrex/tile/work.h"
#include "scalar_walk.h"

namespace imbrex::scalar {

namespace {

using tile::Role;
using Attention = kernels::Attention<float>;

template <class Tag>
auto pointer(void* memory) {
  if constexpr (Tag::role == Role::position) {
    return tile::Counter{0, 1};
  } else {
    return static_cast<typename Tag::Element*>(memory);
  }
}

template <class Tag>
decltype(auto) argument(void* memory, Walk walk) {
  if constexpr (Tag::role == Role::per_row || Tag::role == Role::per_row_out) {
    return *pointer<Tag>(memory);
  } else if constexpr (Tag::role == Role::table) {
    return tile::TableRows<Walk, typename Tag::Element>{walk, pointer<Tag>(memory), 1};
  } else {
    return tile::make_row(walk, pointer<Tag>(memory));
  }
}

template <class Body, class... Tags>
void run_map(const Body& body, List<Tags...> tags, void* memory) {
  tile::map_elements(body, tags, Cursor{0}, pointer<Tags>(memory)...);
}

template <class Body, class... Tags>
void run_rows(const Body& body, List<Tags...> /*operands*/, void* memory, Walk walk) {
  body(argument<Tags>(memory, walk)...);
}

template <class... Maps, class... Rows>
void run_all(List<Maps...> /*maps*/, List<Rows...> /*rows*/, const void* body, void* memory, Walk walk) {
  (run_map(*static_cast<const Maps*>(body), typename Maps::Operands{}, memory), ...);
  (run_rows(*static_cast<const Rows*>(body), typename Rows::Operands{}, memory, walk), ...);
}

}  // namespace

// NOLINTBEGIN(misc-use-internal-linkage): or the compiler would drop them
void instantiate_catalogue(const void* body, void* memory, Walk walk) {
  run_all(kernels::MapBodies<float>{}, kernels::RowsBodies<float>{}, body, memory, walk);
}

float instantiate_attention(const Attention& body, float* memory, Walk walk, float maximum, float sum) {
  const auto scores = tile::make_row(walk, memory);
  const auto keys = tile::columns_of(scores);
  Attention::hide_future(scores, 0U, keys);
  const float fade = Attention::absorb(scores, maximum, sum, body.dropout_of(0), keys);
  Attention::differentiate(scores, scores, maximum, sum, fade, body.dropout_of(0), keys);
  return Attention::count_live(Attention::bias_of_flags(scores), maximum);
}
// NOLINTEND(misc-use-internal-linkage)

}  // namespace imbrex::scalar
