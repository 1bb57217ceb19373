// Rounds attention's operands and tiles to pairs of int16 or of bf16.
//
// In int16, each token's row has its own step, so no token's size costs another any digits. A row is scaled until its
// norm is `int16_limit`, and by Cauchy-Schwarz no sum over features overflows. A tile takes in the steps of the rows
// that it will meet, and each of its lines is then scaled until its absolute values add up to that limit. So no sum
// over tokens overflows, and the weights that round to zero hold under 0.4% of their line, however long the sequence.
#pragma once

#include "imbrex/tile/cpu/attention/token_rows.h"
#include "imbrex/tile/cpu/attention/workers.h"

namespace imbrex::tile::cpu {

constexpr float int16_limit = 32000;

// A format rounds a number, which `low` and `high` then move to a half of its lane.
struct Int16Halves {
  static constexpr bool is_scaled = true;
  using Source = float;
  static constexpr Format source_format = Format::float32;

  static Bits round(Floats x, Floats factor) { return to_bits(fma(x, factor, 0x1.8p23F)); }
  static Bits low(Bits rounded) { return rounded & 0xffffU; }
  static Bits high(Bits rounded) { return rounded << 16; }
};

struct BFloat16Halves {
  static constexpr bool is_scaled = false;
  using Source = BFloat16;
  static constexpr Format source_format = Format::bfloat16;

  static Bits round(Floats x, Floats /*factor*/) { return to_bits(x) + 0x8000U; }
  static Bits low(Bits rounded) { return rounded >> 16; }
  static Bits high(Bits rounded) { return rounded & 0xffff0000U; }
};

// Holds one head's queries, keys, values or `dout`, in the layouts that its products read.
class RoundedRows {
 public:
  enum Layout : std::uint8_t { none = 0, feature_pairs = 1, token_pairs = 2, both = 3 };

  RoundedRows(ScratchCutter& scratch, Index most_rows, Index size, Layout layout)
      : size(size),
        by_features(scratch.take_rows((layout & feature_pairs) != 0 ? most_rows + 1 : 0, words())),
        by_tokens(scratch.take_rows((layout & token_pairs) != 0 ? ceil_div(most_rows, 2) : 0, size)),
        steps(scratch.take(layout != none ? round_up(most_rows, width) + width : 0)),
        layout_(layout) {}

  Index words() const { return ceil_div(size, 2); }

  // Says whether the format can hold the rows: they are finite, and in int16 their squares stay in range.
  bool fits() const { return fits_; }
  float largest_norm() const { return largest_norm_; }

  // Returns what is added to each sum of a tile's absolute values, so that a line of zeros has a finite factor.
  float least_total() const { return largest_norm_ * 1e-29F + 1e-33F; }

  // `buffer` has room for `width` + 1 rows. Rows that are centred have their mean taken out.
  template <class Halves>
  void round(AnyMatrix from, Index rows, Matrix<float> buffer, bool centres = false) {
    if (source_.is_repeated(from, rows)) return;
    float* mean = buffer.at(width, 0);
    if (centres) find_mean(from, rows, buffer, mean);
    Extremes extremes;
    for (Index first = 0; first < rows; first += width) {
      const Span some{first, std::min<Index>(width, rows - first)};
      if (!centres && has_whole_vectors(from, size, Halves::source_format)) {
        round_group<Halves>(from.from(first, 0).as<const typename Halves::Source>(), some, extremes);
      } else if (centres) {
        subtract(in_whole_vectors(from.from(first, 0), some.count, size, buffer), some.count, mean, buffer);
        round_group<Halves, float>(buffer, some, extremes);
      } else {
        round_group<Halves>(copy_rows(from.from(first, 0), some.count, size, buffer), some, extremes);
      }
    }
    store(steps + round_up(rows, width), 0.F);
    const bool is_zero = fold_lanes(SumFold{}, where((extremes.bits << 1) == 0U, 0.F, Floats(1.F))) == 0;
    largest_norm_ = fold_lanes(MaxFold{}, extremes.norms);
    fits_ = fold_lanes(SumFold{}, from_bits(extremes.nans)) == 0 &&
            (!Halves::is_scaled || is_zero || (largest_norm_ > 1e-15F && largest_norm_ < 1e15F));
  }

  Index size;
  Matrix<float> by_features;  // A word has two neighbours in a row.
  Matrix<float> by_tokens;    // A word has one feature of two neighbouring rows.
  float* steps;               // Each row has the distance between two of its integers.

 private:
  struct Extremes {
    Floats norms = 0.F;
    Bits bits = 0U;  // It is the union of all elements' bits, whose squares may have underflowed.
    Bits nans = 0U;  // It is the union of some values times zero, where only a NaN has bits beside its sign.
  };

  void find_mean(AnyMatrix from, Index rows, Matrix<float> buffer, float* mean) const {
    std::fill_n(mean, round_up(size, width), 0.F);
    const Floats share = 1.F / static_cast<float>(rows);
    for (Index first = 0; first < rows; first += width) {
      const Index count = std::min<Index>(width, rows - first);
      const Matrix<const float> some = in_whole_vectors(from.from(first, 0), count, size, buffer);
      for (Index column = 0; column < size; column += width) {
        Floats sum = 0.F;
        for (Index row = 0; row < count; ++row) sum = sum + load(some.at(row, 0) + column);
        store(mean + column, fma(sum, share, load(mean + column)));
      }
    }
  }

  void subtract(Matrix<const float> from, Index rows, const float* mean, Matrix<float> to) const {
    for (Index column = 0; column < size; column += width) {
      const Floats centre = load(mean + column);
      for (Index row = 0; row < rows; ++row) store(to.at(row, 0) + column, load(from.at(row, 0) + column) - centre);
    }
  }

  // Takes at most `width` rows of whole vectors.
  template <class Halves, class T>
  [[gnu::noinline]] IMBREX_FLATTEN void round_group(Matrix<const T> from, Span rows, Extremes& all) const {
    Extremes extremes = all;
    const Index columns = size, ahead = width * from.row_stride;
    float factors[width + 1] = {};  // NOLINT(misc-const-correctness)
    if constexpr (Halves::is_scaled) {
      const Floats norms = sqrt(sums_of_lanes(rows.count, [&](Index row) {
        Floats squares = 0.F;
        for (Index column = 0; column < columns; column += width) {
          const Floats x = load(from.at(row, 0) + column);
          squares = fma(x, x, squares);
          extremes.bits = extremes.bits | to_bits(x);
        }
        return squares;
      }));
      extremes.norms = max(extremes.norms, norms);
      extremes.nans = extremes.nans | to_bits(norms * 0.F);
      const Floats step = max(norms, 1e-18F) * (1 / int16_limit);
      store(steps + rows.first, step);
      store(factors, 1.F / step);
    }
    const bool has_feature_pairs = (layout_ & feature_pairs) != 0, has_token_pairs = (layout_ & token_pairs) != 0;
    for (Index row = 0; row < rows.count; row += 2) {
      const bool has_partner = row + 1 < rows.count;
      const T *even_row = from.at(row, 0), *odd_row = from.at(row + (has_partner ? 1 : 0), 0);
      const Floats even_factor = factors[row], odd_factor = factors[row + 1];
      float* features = by_features.data + (has_feature_pairs ? (rows.first + row) * by_features.row_stride : 0);
      float* tokens = by_tokens.data + (has_token_pairs ? (rows.first + row) / 2 * by_tokens.row_stride : 0);
      const Index stride = by_features.row_stride;
      for (Index column = 0; column < columns; column += width) {
        prefetch(even_row, ahead + column);
        prefetch(odd_row, ahead + column);
        const Floats x = load(even_row + column), y = has_partner ? load(odd_row + column) : Floats(0.F);
        if constexpr (!Halves::is_scaled) extremes.nans = extremes.nans | to_bits(fma(x, 0.F, y * 0.F));
        const Bits even = Halves::low(Halves::round(x, even_factor)), odd = Halves::round(y, odd_factor);
        if (has_token_pairs) store(tokens + column, from_bits(even | Halves::high(odd)));
        if (!has_feature_pairs) continue;
        isa::store_shorts(features + column / 2, even.raw);
        isa::store_shorts(features + stride + column / 2, Halves::low(odd).raw);
      }
    }
    all = extremes;
  }

  Layout layout_;
  LastRows source_;
  bool fits_ = false;
  float largest_norm_ = 0;
};

// Rounds a strip of a tile for a sum over its keys, which meet `mixed` from row `first_key` on. A word gets two keys of
// one query, and `scales` gets each query's step. It overwrites the strip up to the next multiple of four keys.
template <class Halves>
[[gnu::noinline]] IMBREX_FLATTEN void round_key_pairs(float* strip, Index keys, const RoundedRows& mixed,
                                                      Index first_key, float* words, float* scales) {
  for (Index key = keys; key % 4 != 0; ++key) store(strip + key * tile_stride, 0.F);
  const float* steps = mixed.steps + first_key;
  Floats factor = 1.F;
  if constexpr (Halves::is_scaled) {
    // The first key is even, so leaving hidden keys out does not change the order of these sums.
    Floats totals[4] = {0.F, 0.F, 0.F, 0.F};  // NOLINT(misc-const-correctness)
    for (Index key = 0; key < keys; key += 4)
      unrolled<4>(
          [&](auto i) { totals[i] = fma(abs(load(strip + (key + i) * tile_stride)), steps[key + i], totals[i]); });
    const Floats scale = ((totals[0] + totals[2]) + (totals[1] + totals[3]) + mixed.least_total()) * (1 / int16_limit);
    store(scales, scale);
    factor = 1.F / scale;
  }
  const auto rounded = [&](Index key) {
    return Halves::round(load(strip + key * tile_stride), Halves::is_scaled ? factor * steps[key] : factor);
  };
  for (Index key = 0; key < keys; key += 2, words += tile_stride)
    store(words, from_bits(Halves::low(rounded(key)) | Halves::high(rounded(key + 1))));
}

// Rounds some rows of a tile for a sum over `lanes` queries, which meet `mixed` from row `first_query` on. A word gets
// two queries of one key, and `scales` gets each key's step, in whole vectors.
template <class Halves>
[[gnu::noinline]] IMBREX_FLATTEN void round_query_pairs(const float* tile, Index keys, Index lanes,
                                                        const RoundedRows& mixed, Index first_query, float* words,
                                                        float* scales) {
  const auto with_strips = [&](auto strips) {
    Floats steps[strips];
    unrolled<strips>([&](auto j) { steps[j] = Halves::is_scaled ? load(mixed.steps + first_query + j * width) : 1.F; });
    for (Index first = 0; first < keys; first += width) {
      const Index count = std::min<Index>(width, keys - first);
      const float* rows = tile + first * tile_stride;
      float factors[width] = {};  // NOLINT(misc-const-correctness)
      if constexpr (Halves::is_scaled) {
        const Floats totals = sums_of_lanes(count, [&](Index key) {
          Floats total = 0.F;
          unrolled<strips>(
              [&](auto j) { total = fma(abs(load(rows + key * tile_stride + j * width)), steps[j], total); });
          return total;
        });
        const Floats scale = (totals + mixed.least_total()) * (1 / int16_limit);
        store(scales + first, scale);
        store(factors, 1.F / scale);
      }
      for (Index key = 0; key < count; ++key) {
        const Floats factor = factors[key];
        unrolled<strips>([&](auto j) {
          const Bits rounded = Halves::round(load(rows + key * tile_stride + j * width), steps[j] * factor);
          isa::store_shorts(words + (first + key) * tile_stride + j * width / 2, Halves::low(rounded).raw);
        });
      }
    }
  };
  unrolled<tile_queries / width>([&](auto fewer) {
    constexpr Index strips = tile_queries / width - decltype(fewer)::value;
    if (ceil_div(lanes, width) == strips) with_strips(std::integral_constant<Index, strips>{});
  });
}

}  // namespace imbrex::tile::cpu
