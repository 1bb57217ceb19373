// What Hopper's two attention kernels share: their variants, their products, and what happens to a score.
#pragma once

#include "imbrex/tile/cuda/hopper/packed_mask.cuh"
#include "imbrex/tile/cuda/hopper/pipeline.cuh"
#include "imbrex/tile/cuda/hopper/tile_store.cuh"
#include "imbrex/tile/cuda/softmax_steps.cuh"

namespace imbrex::tile::cuda {

// A block holds so many queries, or in the backward pass keys.
constexpr unsigned attention_rows = 128;

// A plain problem has a positive scale, and no mask tensor, dropout or modifier.
template <class T, unsigned Size, bool IsPlain>
struct AttentionVariant {
  using Element = T;
  static constexpr unsigned size = Size, row_bytes = Size * sizeof(T);
  static constexpr bool is_plain = IsPlain;

  IMBREX_DEVICE static BoxTile tile(unsigned offset, unsigned rows) {
    return {AlignedShared::tiles(offset), rows, Size / BoxTile::panel_columns};
  }

  // Starts the product of a consumer's held rows with all the streamed ones.
  template <unsigned Tiles>
  IMBREX_DEVICE static void start_scores(Accumulator (&scores)[Tiles], BoxTile held, unsigned consumer,
                                         BoxTile streamed) {
    fence_products();
    IMBREX_UNROLL
    for (unsigned k = 0; k < Size; k += 16) {
      wgmma<false, false>(T{}, scores, describe<hopper>(held, true, 64 * consumer, k),
                          describe<hopper>(streamed, true, 0, k), k > 0);
    }
    commit_products();
  }

  // Starts adding the streamed rows, by their weights.
  template <unsigned Steps>
  IMBREX_DEVICE static void start_mix(Accumulator (&sums)[Size / 8], Words<4> (&weights)[Steps], BoxTile streamed) {
    pin_all(weights);
    pin_all(sums);
    fence_products();
    IMBREX_UNROLL
    for (unsigned k = 0; k < Steps; ++k) wgmma(T{}, sums, weights[k], describe<hopper>(streamed, false, 0, 16 * k));
    commit_products();
  }
};

// Calls use(variant) if Hopper has kernels for this problem, and returns whether that took it.
template <class Body, class Use>
bool with_hopper_variant(const Context& context, const Body& body, const AttentionWork& work, Format format, Use use) {
  if (format == Format::float32 || work.head_size != work.value_size || specific_architecture(context) != hopper)
    return false;
  if (work.mask_kind == MaskKind::additive && work.mask.format != format) return false;
  if (work.scores.batch() * ceil_div(std::max(work.scores.rows(), work.scores.columns()), 64) >> 31 != 0) return false;
  const auto with_size = [&](auto type, auto size) {
    using T = decltype(type);
    if constexpr (!Body::modifies) {
      if (work.mask_kind == MaskKind::none && body.dropout_probability == 0 && body.scale > 0)
        return use(AttentionVariant<T, decltype(size)::value, true>{});
    }
    return use(AttentionVariant<T, decltype(size)::value, false>{});
  };
  const auto with_type = [&](auto type) {
    if (work.head_size == 64) return with_size(type, std::integral_constant<unsigned, 64>{});
    return work.head_size == 128 && with_size(type, std::integral_constant<unsigned, 128>{});
  };
  return format == Format::bfloat16 ? with_type(BFloat16{}) : with_type(Float16{});
}

// Nothing if TMA cannot address it, or it is in the other 16-bit format.
inline std::optional<TileStore> attention_result(const View& view, const AttentionWork& work, Index rows,
                                                 Format format) {
  if (view.format != format && view.format != Format::float32) return {};
  return TileStore::of(view, work.scores, rows, work.head_size);
}

// Handles the scores of a warp's 16 held rows of one head.
template <class Variant, bool Transposed, class Body>
class WarpScores {
 public:
  using Dropout = decltype(std::declval<Body>().dropout_of(0));

  IMBREX_DEVICE WarpScores(const Body& body, const AttentionWork& work, const View& packed_mask, Index head,
                           Index first_row)
      : body_(body),
        rule_(body, work, head),
        mask_(packed_mask, work.scores, head, first_row),
        dropout_(Variant::is_plain ? no_dropout() : seeded(body, work.seed).dropout_of(head)),
        first_row_(first_row) {}

  IMBREX_DEVICE Dropout dropout() const { return dropout_; }
  IMBREX_DEVICE static Dropout no_dropout() { return Dropout(0); }

  IMBREX_DEVICE float folded_scale() const { return folds_scale ? body_.scale : 1; }
  IMBREX_DEVICE FastExp exponential() const { return FastExp(folded_scale()); }

  // Makes products fit for `exponential`.
  template <unsigned Tiles, class Slopes = std::nullptr_t>
  IMBREX_DEVICE void prepare(Accumulator* scores, unsigned first_column, [[maybe_unused]] Slopes slopes = {}) const {
    const auto corner = Transposed ? Pair<Index>{first_column, first_row_} : Pair<Index>{first_row_, first_column};
    if constexpr (!folds_scale) rule_.template scale<Tiles>(scores, corner, slopes);
    if constexpr (!Variant::is_plain) mask_.template add_to<Tiles>(scores, first_column);
    rule_.template hide<Tiles>(scores, corner);
  }

 private:
  // A backward pass must round each score as its stored maximum was.
  static constexpr bool folds_scale = Variant::is_plain && !Transposed;

  const Body& body_;
  ScoreRule<Body, Transposed> rule_;
  MaskRows<typename Variant::Element> mask_;
  Dropout dropout_;
  Index first_row_;
};

}  // namespace imbrex::tile::cuda
