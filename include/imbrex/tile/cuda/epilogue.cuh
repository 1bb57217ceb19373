// What follows a product, a strip at a time: the bias or C, the store, and a `map` body.
#pragma once

#include "imbrex/tile/cuda/map.cuh"
#include "imbrex/tile/cuda/shared_tile.cuh"

namespace imbrex::tile::cuda {

IMBREX_DEVICE Strip read_strip(SharedTile<float> tile, unsigned row, unsigned column) {
  const auto left = read_floats<4>(tile.at(row, column)), right = read_floats<4>(tile.at(row, column + 4));
  return make_lanes<strip_width>([&](int i) { return i < 4 ? left.at[i % 4] : right.at[i % 4]; });
}

// One of some epilogues, chosen at run time. Otherwise each would multiply the number of GEMM kernels.
template <class Epilogues>
class AnyEpilogue;

template <class... Epilogues>
class AnyEpilogue<List<Epilogues...>> {
 public:
  AnyEpilogue(const Work& result, const View& bias_or_c) : result_(result), bias_or_c_(bias_or_c) {}

  template <class Chosen>
  AnyEpilogue(const Chosen& epilogue, const GemmWork& work) : result_(work.result), bias_or_c_(work.bias_or_c) {
    if constexpr (!std::is_empty_v<Chosen>) static_cast<Chosen&>(bodies_) = epilogue;
    int number = 0;
    ((chosen_ = std::is_same_v<Chosen, Epilogues> && Chosen::Operands::size > 0 ? number : chosen_, ++number), ...);
    for (int i = 1; i < Chosen::Operands::size; ++i) stores_ &= result_.operands[i].data != result_.operands[0].data;
  }

  IMBREX_KERNEL const Shape& shape() const { return result_.shape; }
  IMBREX_KERNEL const View& product() const { return result_.operands[0]; }
  IMBREX_KERNEL const View& bias_or_c() const { return bias_or_c_; }
  bool has_body() const { return chosen_ >= 0; }
  IMBREX_DEVICE bool holds(Place place) const { return place.row < shape().rows() && place.column < shape().columns(); }

  // One copy serves all of Ampere's kernels. A kernel with `wgmma` must make no calls, and takes `finish`.
  IMBREX_OUTLINED void operator()(Place place, Strip product) const { finish(place, product); }

  IMBREX_DEVICE void finish(Place place, Strip product) const {
    const StripCursor cursor = StripCursor::at(place.column, shape().columns());
    if (bias_or_c_.data != nullptr) product = product + cursor.load(entered(shape(), bias_or_c_, place));
    if (stores_) cursor.store(entered(shape(), result_.operands[0], place), product);
    int number = 0;
    ((number++ == chosen_ ? apply<Epilogues>(cursor, place, product) : void()), ...);
  }

 private:
  template <class Epilogue>
  IMBREX_DEVICE void apply(StripCursor cursor, Place place, Strip product) const {
    constexpr int others = Epilogue::Operands::size - 1;
    if constexpr (others > 0)
      apply<Epilogue>(cursor, place, product, typename Epilogue::Operands{}, std::make_index_sequence<others>{});
  }

  template <class Epilogue, class First, class... Tags, std::size_t... I>
  IMBREX_DEVICE void apply(StripCursor cursor, Place place, Strip product, List<First, Tags...> tags,
                           std::index_sequence<I...> /*others*/) const {
    const View* others = result_.operands + 1;
    const auto offsets = offsets_of<sizeof...(I)>(shape(), others, place);
    map_elements(seeded<Epilogue>(bodies_, result_.seed), tags, cursor, product,
                 strip_pointer<Tags>(others[I], offsets.at[I])...);
  }

  struct Bodies : Epilogues... {};

  Bodies bodies_{};
  Work result_;
  View bias_or_c_;
  int chosen_ = -1;
  bool stores_ = true;  // unless the body writes C itself
};

}  // namespace imbrex::tile::cuda
