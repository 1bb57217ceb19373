// One `map` body over many flat tensors in one launch, as an optimiser's step needs it.
#pragma once

#include <algorithm>

#include "imbrex/tile/cuda/map.cuh"

namespace imbrex::tile::cuda {

// The list travels in the kernel's arguments, so nothing is copied to the device first.
template <class Body>
struct MapListKernel : KernelLimits<map_threads> {
  static constexpr int most_entries = 60;
  static constexpr Index block_elements = Index{4} * map_threads * strip_width;

  Body body;
  Format formats[FlatOperands::most] = {};
  FlatOperands entries[most_entries] = {};
  unsigned first_blocks[most_entries + 1] = {};

  IMBREX_DEVICE void operator()() const {
    run(typename Body::Operands{}, std::make_index_sequence<Body::Operands::size>{});
  }

  template <class... Tags, std::size_t... I>
  IMBREX_DEVICE void run(List<Tags...> tags, std::index_sequence<I...> /*numbers*/) const {
    int number = 0;
    while (block_number() >= first_blocks[number + 1]) ++number;
    const FlatOperands& entry = entries[number];
    const Index first = (block_number() - first_blocks[number]) * block_elements;
    IMBREX_NO_UNROLL
    for (Index at = first + Index{thread_number()} * strip_width; at < first + block_elements && at < entry.elements;
         at += Index{map_threads} * strip_width) {
      map_elements(body, tags, StripCursor::at(at, entry.elements),
                   AnyMatrix{entry.data[I], 0, 1, formats[I]}.from(0, at)...);
    }
  }
};

template <class Body>
void map_list(const Context& context, const Body& body, const MapListWork& work) {
  using Kernel = MapListKernel<Body>;
  for (Index first = 0; first < work.count; first += Kernel::most_entries) {
    const Index count = std::min<Index>(work.count - first, Kernel::most_entries);
    Kernel kernel{{}, body};
    std::copy_n(work.formats, FlatOperands::most, kernel.formats);
    for (Index i = 0; i < count; ++i) {
      kernel.entries[i] = work.entries[first + i];
      kernel.first_blocks[i + 1] =
          kernel.first_blocks[i] + ceil_div(kernel.entries[i].elements, Kernel::block_elements);
    }
    launch(context, {kernel.first_blocks[count], map_threads}, kernel);
  }
}

}  // namespace imbrex::tile::cuda
