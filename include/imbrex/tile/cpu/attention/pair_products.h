// Computes attention's matmuls on a unit that multiplies pairs of int16 or of bf16, at twice the rate of fp32.
#pragma once

#include "imbrex/tile/cpu/attention/pair_rounding.h"
#include "imbrex/tile/cpu/attention/products.h"
#include "imbrex/tile/cpu/attention/register_tile.h"

namespace imbrex::tile::cpu {

// One instruction's three kinds of product.
struct PairKernels {
  using Multiply = void (*)(const TileProduct& product, Index rows, Index columns, Prefetcher& prefetcher);

  NumberFormat format;
  Multiply over_features, over_keys, over_queries;
};

// Returns the kernels of the first instruction that the processor has and that pays, or null.
template <NumberFormat Format>
const PairKernels* first_pair_kernels(List<> /*atoms*/) {
  return nullptr;
}

template <NumberFormat Format, class Atom, class... Others>
const PairKernels* first_pair_kernels(List<Atom, Others...> /*atoms*/) {
  using Unit = PairUnit<Atom, Format>;
  static constexpr PairKernels kernels{Format, multiply_words<Unit, SumOver::features>,
                                       multiply_words<Unit, SumOver::keys>, multiply_words<Unit, SumOver::queries>};
  return Atom::is_supported() && Atom::pays() ? &kernels : first_pair_kernels<Format>(List<Others...>{});
}

// Returns null unless the precision allows pairs. bf16 holds operands of its own type exactly, and has stock's rounding
// of the weights. int16 is finer than that, and so serves all other types.
inline const PairKernels* pair_kernels_for(const Context& context, const AttentionWork& work) {
  if (context.precision == Precision::highest) return nullptr;
  const auto is_bfloat16 = [](const View& view) { return view.format == Format::bfloat16; };
  if (is_bfloat16(work.query) && is_bfloat16(work.key) && is_bfloat16(work.value) && is_bfloat16(work.out)) {
    if (const PairKernels* kernels = first_pair_kernels<NumberFormat::bfloat16>(isa::BFloat16Atoms{})) return kernels;
  }
  return context.precision == Precision::int8 ? first_pair_kernels<NumberFormat::int16>(isa::Int16Atoms{}) : nullptr;
}

class PairProducts final : public AttentionProducts {
 public:
  // Without kernels it takes no head, and no memory.
  PairProducts(ScratchCutter& scratch, const AttentionPass& pass, const PairKernels* kernels)
      : pass_(pass),
        kernels_(pays(pass.work, pass.most_queries, pass.most_keys) ? kernels : nullptr),
        query_(rounded(scratch, pass.most_queries, pass.work.head_size, Rounded::feature_pairs, Rounded::both)),
        key_(rounded(scratch, pass.most_keys, pass.work.head_size, Rounded::feature_pairs,
                     is_int16() ? Rounded::feature_pairs : Rounded::both)),
        centred_key_(rounded(scratch, pass.most_keys, pass.work.head_size, Rounded::none,
                             is_int16() ? Rounded::token_pairs : Rounded::none)),
        value_(rounded(scratch, pass.most_keys, pass.work.value_size, Rounded::token_pairs, Rounded::feature_pairs)),
        dout_(rounded(scratch, pass.most_queries, pass.work.value_size, Rounded::none, Rounded::both)) {
    if (kernels_ == nullptr) return;
    buffer_ = scratch.take_rows(Index{2} * width, std::max(pass.work.head_size, pass.work.value_size));
    query_tile_.words = scratch.take(query_.by_features.row_stride * tile_stride);
    dout_tile_.words = scratch.take(dout_.by_features.row_stride * tile_stride);
    words_ = scratch.take(floats_in_tile / 2);
  }

  // Rounds a head's operands. Returns false if it is better done in fp32, which depends on nothing but the head.
  bool start_head(const Head& head) {
    if (kernels_ == nullptr || !pays(pass_.work, head.queries, head.keys)) return false;
    return is_int16() ? round_head<Int16Halves>(head) : round_head<BFloat16Halves>(head);
  }

  void start_queries(const Head& head, Span queries, float* out_dot_dout) override {
    transpose(query_, queries, pass_.scale, query_tile_);
    if (!pass_.is_backward()) return;
    transpose(dout_, queries, 1.F, dout_tile_);
    const AnyMatrix all_out = head.rows(pass_.work.out), all_dout = head.rows(*pass_.dout);
    const Index size = dout_.size;
    for (Index lane = 0; lane < queries.count; lane += width) {
      const Index first = queries.first + lane, count = lanes_from(lane, queries.count);
      const auto out = in_whole_vectors(all_out.from(first, 0), count, size, buffer_);
      const auto dout = in_whole_vectors(all_dout.from(first, 0), count, size, buffer_.from(width, 0));
      store(out_dot_dout + lane, dot_products(out, dout, count, size));
    }
  }

  void compute_scores(const Staircase& part, float* tile, Prefetcher& prefetcher) override {
    fill(part, key_, query_tile_, tile, prefetcher);
  }

  void compute_weight_gradients(const Staircase& part, float* tile, Prefetcher& prefetcher) override {
    fill(part, value_, dout_tile_, tile, prefetcher);
  }

  // The first key is even.
  void add_to_queries(const Staircase& part, float* tile, Matrix<float> sums, Prefetcher& prefetcher) override {
    const Rounded& mixed = mixed_for_queries();
    const auto round = is_int16() ? round_key_pairs<Int16Halves> : round_key_pairs<BFloat16Halves>;
    part.for_each_run_of_queries([&](Span lanes, Index keys) {
      for (Index lane = lanes.first; lane < lanes.end(); lane += width)
        round(tile + lane, keys, mixed, part.keys.first, words_ + lane, scales_ + lane);
      kernels_->over_keys({words_ + lanes.first, mixed.by_tokens.at(part.keys.first / 2, 0), mixed.by_tokens.row_stride,
                           sums.from(lanes.first, 0), ceil_div(keys, 2), scales_ + lanes.first},
                          lanes.count, mixed.size, prefetcher);
    });
  }

  void add_to_keys(const Staircase& part, const float* weights, const float* dscores, Matrix<float> dvalue,
                   Matrix<float> dkey, Prefetcher& prefetcher) override {
    const auto round = is_int16() ? round_query_pairs<Int16Halves> : round_query_pairs<BFloat16Halves>;
    const auto add = [&](const float* tile, const Rounded& mixed, Matrix<float> sums) {
      part.for_each_run_of_keys([&](Span keys, Index lane) {
        const Span queries{part.queries.first + lane, part.queries.count - lane};
        for (Index first = keys.first; first < keys.end(); first += keys_in_l1) {
          const Index count = std::min(keys_in_l1, keys.end() - first);
          round(tile + first * tile_stride + lane, count, queries.count, mixed, queries.first, words_, scales_);
          kernels_->over_queries({words_, mixed.by_tokens.at(queries.first / 2, 0), mixed.by_tokens.row_stride,
                                  sums.from(first, 0), ceil_div(queries.count, 2), scales_},
                                 count, mixed.size, prefetcher);
        }
      });
    };
    add(weights, dout_, dvalue);
    add(dscores, query_, dkey);
  }

  void look_ahead_to(Span keys, Prefetcher& prefetcher) const override {
    const Rounded& mixed = mixed_for_queries();
    prefetcher.add(any(mixed.by_tokens.from(keys.first / 2, 0)), keys.count / 2, mixed.size);
    if (pass_.is_backward()) prefetcher.add(any(value_.by_features.from(keys.first, 0)), keys.count, value_.words());
    prefetcher.add(any(key_.by_features.from(keys.first, 0)), keys.count, key_.words());
  }

 private:
  using Rounded = RoundedRows;

  static constexpr Index keys_in_l1 = 48;  // They are rounded and multiplied in turn, in whole register tiles.

  // A score's error in int16 is about 1.3e-5 of the product of its query's and its key's norms, times the scale.
  static constexpr float most_int16_score = 1024;

  // A block of queries or of `dout`, transposed.
  struct QueryTile {
    float* words = nullptr;
    float scales[tile_queries] = {};
  };

  // Rounding a smaller head costs more than its products gain.
  static bool pays(const AttentionWork& work, Index queries, Index keys) {
    return std::min(queries, keys) >= 64 && std::min(work.head_size, work.value_size) >= 32;
  }

  bool is_int16() const { return kernels_ != nullptr && kernels_->format == NumberFormat::int16; }

  Rounded rounded(ScratchCutter& scratch, Index rows, Index size, Rounded::Layout forward,
                  Rounded::Layout backward) const {
    return {scratch, rows, size, kernels_ == nullptr ? Rounded::none : pass_.is_backward() ? backward : forward};
  }

  // The gradients of a query's scores add up to zero, so its own gradient does not depend on the keys' mean. Their
  // errors do not cancel, and a large mean would magnify those.
  const Rounded& mixed_for_queries() const { return !pass_.is_backward() ? value_ : is_int16() ? centred_key_ : key_; }

  template <class Halves>
  bool round_head(const Head& head) {
    const AttentionWork& work = pass_.work;
    query_.round<Halves>(head.rows(work.query), head.queries, buffer_);
    key_.round<Halves>(head.rows(work.key), head.keys, buffer_);
    const float largest_score = query_.largest_norm() * key_.largest_norm() * std::abs(pass_.scale);
    if (!query_.fits() || !key_.fits() || !(largest_score <= most_int16_score)) return false;
    value_.round<Halves>(head.rows(work.value), head.keys, buffer_);
    if (!pass_.is_backward()) return value_.fits();
    if (Halves::is_scaled) centred_key_.round<Halves>(head.rows(work.key), head.keys, buffer_, true);
    dout_.round<Halves>(head.rows(*pass_.dout), head.queries, buffer_);
    return value_.fits() && dout_.fits() && mixed_for_queries().fits();
  }

  void transpose(const Rounded& from, Span queries, float scale, QueryTile& tile) const {
    transpose_to_tile(from.by_features.from(queries.first, 0), queries.count, from.words(), tile.words);
    for (Index lane = 0; lane < queries.count; lane += width)
      store(tile.scales + lane, is_int16() ? load(from.steps + queries.first + lane) * scale : Floats(scale));
  }

  IMBREX_FLATTEN static Floats dot_products(Matrix<const float> a, Matrix<const float> b, Index rows, Index size) {
    return sums_of_lanes(rows, [&](Index row) {
      Floats sum = 0.F;
      for (Index at = 0; at < size; at += width) sum = fma(load(a.at(row, 0) + at), load(b.at(row, 0) + at), sum);
      return sum;
    });
  }

  void fill(const Staircase& part, const Rounded& of_keys, const QueryTile& of_queries, float* tile,
            Prefetcher& prefetcher) const {
    part.for_each_run_of_keys([&](Span keys, Index lane) {
      const Index first = part.keys.first + keys.first;
      kernels_->over_features({of_keys.by_features.at(first, 0),
                               of_queries.words + lane,
                               of_keys.by_features.row_stride,
                               {tile + keys.first * tile_stride + lane, tile_stride, 1},
                               of_keys.words(),
                               of_keys.steps + first,
                               of_queries.scales + lane},
                              keys.count, part.queries.count - lane, prefetcher);
    });
  }

  const AttentionPass& pass_;
  const PairKernels* kernels_;
  Rounded query_, key_, centred_key_, value_, dout_;
  QueryTile query_tile_, dout_tile_;
  Matrix<float> buffer_;
  float* words_ = nullptr;  // They hold a rounded tile.
  float scales_[std::max(tile_queries, keys_in_l1)] = {};
};

}  // namespace imbrex::tile::cpu
