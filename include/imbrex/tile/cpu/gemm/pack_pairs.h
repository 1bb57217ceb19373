// Packs operands as pairs of 16-bit numbers: block-scaled int16, or bfloat16.
//
// Values are rounded in the order in which they lie in memory. If the panel wants the other order, the pairs are
// transposed afterwards, when there is half as much to move.
#pragma once

#include <numeric>

#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

constexpr Index line_pairs = scale_k / 2;  // A line has so many pairs in one block.
constexpr Index pair_padding = 32;         // A block ends with zeros, up to a multiple of this many steps.

inline Index pair_block_k(Index /*size_k*/) { return scale_k; }

enum class PairOrder : std::uint8_t {
  by_step,  // The lines are adjacent, for an operand that is loaded as vectors of lines.
  by_line,  // Each line's pairs are adjacent, and lines are `line_pairs` apart.
};

template <Index Lines>
struct alignas(64) PairBlock {
  float steps[round_up(Lines, line_floats)];  // One unit of each line's int16 is worth so much.
  float pairs[line_pairs * Lines];            // Each holds the bits of one pair.
};

template <Index Lines, NumberFormat Format, PairOrder Order>
class PairPacker {
 public:
  static constexpr Index group = std::lcm(Lines, Index{width}), vectors = group / width;
  static_assert(Order == PairOrder::by_line || group == Lines);

  static constexpr Packing packing() { return {Lines, group, block_bytes, pack}; }

  static Index block_bytes(Index /*block_k*/) { return sizeof(PairBlock<Lines>); }

  // NOLINTNEXTLINE(readability-non-const-parameter)
  static void pack(const PackedMatrix& packed, PackTask task, PackTask next, float* scratch) {
    PairPacker(packed, task, scratch).run(next);
  }

 private:
  static constexpr bool is_scaled = Format == NumberFormat::int16;

  // Describes some values before they are rounded. Their lanes are lines, or are still to be folded.
  struct Statistics {
    Floats squares = 0.F, signal = 0.F, largest = 0.F;

    void add(Floats x, Floats weight) {
      const Floats square = x * x;
      squares = squares + square;
      signal = signal + square * weight;
      largest = max(abs(x), largest);
    }
  };

  PairPacker(const PackedMatrix& packed, PackTask task, float* tile)
      : packed_(packed),
        lines_(task.lines),
        block_(task.block),
        k_(task.block * scale_k),
        size_k_(packed.k_of(task.block)),
        pairs_(round_up(size_k_, pair_padding) / 2),
        first_(reinterpret_cast<PairBlock<Lines>*>(packed.at(task.lines.first, task.block))),
        tile_(tile) {}

  PairBlock<Lines>& block_of(Index line) const { return first_[line / Lines * packed_.blocks]; }
  float* pairs_of(Index line) const { return block_of(line).pairs + line % Lines * line_pairs; }  // by line
  Index place(Index line) const { return block_ * packed_.stride + lines_.first + line; }

  void run(PackTask next) {
    const AnyMatrix whole = packed_.source.matrix, source = whole.from(k_, lines_.first);
    prefetcher_.add(whole.from(next.block * scale_k, next.lines.first), packed_.k_of(next.block), next.lines.count);
    const bool is_float = source.is_float(), is_readable = is_float || source.format == tile::Format::bfloat16;
    if (is_readable && source.row_stride == 1) {
      const AnyMatrix lines = source.transposed();
      return is_float ? pack_along_lines(lines.as<float>()) : pack_along_lines(lines.as<BFloat16>());
    }
    if (is_readable && source.column_stride == 1 && lines_.count == group)
      return is_float ? pack_across_lines(source.as<float>()) : pack_across_lines(source.as<BFloat16>());
    if (lines_.count < group) std::fill_n(tile_, size_k_ * group, 0.F);
    stage(source, size_k_, lines_.count, tile_, group);
    pack_across_lines(Matrix<float>{tile_, group, 1});
  }

  // Records a vector of lines, and returns what each is multiplied by. A line's norm is scaled to just under the
  // square root of 2^31, with room for the rounding, so by Cauchy-Schwarz no sum of products can overflow.
  Floats choose_scales(Index line, const Statistics& statistics) const {
    constexpr float most_norm = 46300.F, most_value = 32767.F, least = 0x1p-40F;  // Their squares are still normal.
    const Floats largest = statistics.largest;
    // The largest value becomes a whole number, which makes constant and binary data exact.
    const Floats whole = min(most_value, most_norm * largest / sqrt(statistics.squares)) - 0.5F + 0x1p23F - 0x1p23F;
    const Floats step = where(largest > least, largest / whole, 0.F), worth = step * packed_.scaling.unit;
    store(packed_.squares + place(line), statistics.squares);
    store(packed_.signal + place(line), statistics.signal);
    store(packed_.steps + place(line), step * step);
    for (int i = 0; i < width; ++i) {
      block_of(line + i).steps[(line + i) % Lines] = worth.raw[i];
      if (largest.raw[i] > 0 && largest.raw[i] <= least) packed_.flag(lines_.first + line + i, block_) = 1;
    }
    return where(largest > least, whole / largest, 0.F);
  }

  // These leave 16 bits at the bottom of each lane, and zeros above.
  static Bits to_int16(Floats x, Floats scale) {
    constexpr float rounder = 12582912.F;  // 1.5 * 2^23 leaves the nearest integer in the low bits
    return to_bits(fma(x, scale, rounder)) & 0xffffU;
  }
  static Bits to_bfloat16(const float* from) { return BFloat16::narrow(load(from)); }
  static Bits to_bfloat16(const BFloat16* from) { return isa::load_shorts(from); }

  // A vector holds several steps of one line.
  template <class T>
  [[gnu::noinline]] IMBREX_FLATTEN void pack_along_lines(Matrix<T> source) {
    const Index cache_lines = ceil_div(size_k_ * Index{sizeof(T)}, 64) + 1;
    for (Index first = 0; first < group; first += width) {
      const Index count = std::clamp<Index>(lines_.count - first, 0, width);
      const auto row = [&](Index i) -> const T* { return source.at(first + i, 0); };
      if (packed_.sums != nullptr) sum_along_lines(row, first, count);
      Floats scales = 0.F;  // NOLINT(misc-const-correctness)
      if constexpr (is_scaled) scales = balance_along_lines(row, first, count, cache_lines / 2);
      for (Index i = 0; i < width; ++i) {
        float* pairs = Order == PairOrder::by_line ? pairs_of(first + i) : tile_ + i * scale_k;
        prefetcher_.fetch(is_scaled ? cache_lines - cache_lines / 2 : cache_lines);
        if (i >= count) {
          std::fill_n(pairs, pairs_, 0.F);
        } else if constexpr (is_scaled) {
          write_line(tile_ + i * scale_k, scales.raw[i], pairs);
        } else {
          write_line(row(i), 1, pairs);
        }
      }
      if constexpr (Order == PairOrder::by_step)
        stage<float>({tile_, 1, scale_k}, pairs_, width, first_->pairs + first, Lines);
    }
  }

  // Rounds one line and pads it. Only int16 takes the scale, and its pairs may replace its values.
  template <class T>
  void write_line(const T* from, [[maybe_unused]] float scale, float* pairs) const {
    auto* to = reinterpret_cast<BFloat16*>(pairs);
    const Index size_k = size_k_;
    if constexpr (is_scaled) {
      for (Index k = 0; k < size_k; k += width) isa::store_shorts(to + k, to_int16(load(from + k), scale).raw);
    } else if constexpr (std::is_same_v<T, BFloat16>) {
      std::memcpy(to, from, size_k * sizeof(T));
    } else {
      for_each_cursor(0, size_k, [&](auto at) { store(to + at.column, at.load(from)); });
    }
    if (size_k < 2 * pairs_) std::memset(to + size_k, 0, (2 * pairs_ - size_k) * sizeof(BFloat16));
  }

  template <class Row>
  void sum_along_lines(Row row, Index first, Index count) const {
    Floats sums[width];
    for (Index i = 0; i < width; ++i) {
      Floats sum = 0.F;
      for_each_cursor(0, i < count ? size_k_ : 0, [&](auto at) { sum = sum + at.load(row(i)); });
      sums[i] = sum;
    }
    store(packed_.sums + place(first), fold_each(SumFold{}, sums));
  }

  // Leaves a vector of lines in the tile, times their factors, and returns their scales.
  template <class Row>
  Floats balance_along_lines(Row row, Index first, Index count, Index prefetches) {
    const float *factors = packed_.scaling.factors + k_, *weights = packed_.scaling.weights + k_;
    Floats squares[width], signal[width], largest[width];
    for (Index i = 0; i < width; ++i) {
      prefetcher_.fetch(prefetches);
      Statistics line;
      float* to = tile_ + i * scale_k;
      for_each_cursor(0, i < count ? size_k_ : 0, [&](auto at) {
        const Floats x = at.load(row(i)) * at.load(factors);
        store(to + at.column, x);
        line.add(x, at.load(weights));
      });
      squares[i] = line.squares, signal[i] = line.signal, largest[i] = line.largest;
    }
    return choose_scales(first,
                         {fold_each(SumFold{}, squares), fold_each(SumFold{}, signal), fold_each(MaxFold{}, largest)});
  }

  // A vector holds one step of several lines. The source has a whole group of lines, and may be the tile.
  template <class T>
  [[gnu::noinline]] IMBREX_FLATTEN void pack_across_lines(Matrix<T> source) {
    // Rows seldom start at a cache line, so each takes one more.
    constexpr Index cache_lines = ceil_div(group * Index{sizeof(T)}, 64) + 1;
    if (packed_.sums != nullptr) sum_across_lines(source);
    if constexpr (is_scaled) {
      Floats scales[vectors];
      balance_across_lines(source, scales, cache_lines / 2);
      const float* tile = tile_;
      write_across_lines([&](Index k, Index j) { return to_int16(load(tile + k * group + j * width), scales[j]); },
                         cache_lines - cache_lines / 2);
    } else {
      write_across_lines([&](Index k, Index j) { return to_bfloat16(source.at(k, 0) + j * width); }, cache_lines);
    }
  }

  template <class T>
  void sum_across_lines(Matrix<T> source) const {
    Floats sums[vectors];
    unrolled<vectors>([&](auto j) { sums[j] = 0.F; });
    for (Index k = 0; k < size_k_; ++k)
      unrolled<vectors>([&](auto j) { sums[j] = sums[j] + load(source.at(k, 0) + j * width); });
    unrolled<vectors>([&](auto j) { store(packed_.sums + place(j * width), sums[j]); });
  }

  // Leaves the group in the tile, times its factors.
  template <class T>
  void balance_across_lines(Matrix<T> source, Floats (&scales)[vectors], Index prefetches) {
    const float *factors = packed_.scaling.factors + k_, *weights = packed_.scaling.weights + k_;
    Statistics statistics[vectors];
    Prefetcher::Run run = prefetcher_.resume();
    for (Index k = 0; k < size_k_; ++k) {
      for (Index i = 0; i < prefetches; ++i) prefetcher_.step(run);
      const Floats factor = factors[k], weight = weights[k];
      unrolled<vectors>([&](auto j) {
        const Floats x = load(source.at(k, 0) + j * width) * factor;
        store(tile_ + k * group + j * width, x);
        statistics[j].add(x, weight);
      });
    }
    prefetcher_.pause(run);
    unrolled<vectors>([&](auto j) { scales[j] = choose_scales(j * width, statistics[j]); });
  }

  // `rounded(k, j)` gives step k of vector j of the lines. Each step comes with `prefetches` prefetches.
  template <class Rounded>
  void write_across_lines(Rounded rounded, Index prefetches) {
    constexpr bool transposes = Order == PairOrder::by_line;
    alignas(64) float by_step[width * group];
    const Index size_k = size_k_;
    for (Index first = 0; first < pairs_; first += width) {
      float* to = transposes ? by_step : first_->pairs + first * group;
      for (Index k = 2 * first; k < 2 * (first + width); k += 2, to += group) {
        prefetcher_.fetch(2 * prefetches);
        unrolled<vectors>([&](auto j) {
          const Bits low = k < size_k ? rounded(k, j) : 0U, high = k + 1 < size_k ? rounded(k + 1, j) : 0U;
          store(to + j * width, from_bits(low | high << 16));
        });
      }
      if constexpr (transposes) {
        unrolled<vectors>([&](auto j) {
          Floats square[width];
          load_transposed<float>({by_step + j * width, group, 1}, width, width, square);
          unrolled<width>([&](auto i) { store(pairs_of(j * width + i) + first, square[i]); });
        });
      }
    }
  }

  const PackedMatrix& packed_;
  Span lines_;
  Index block_, k_, size_k_;
  Index pairs_;  // A line has so many, with its padding.
  PairBlock<Lines>* first_;
  float* tile_;
  Prefetcher prefetcher_;
};

}  // namespace imbrex::tile::cpu
