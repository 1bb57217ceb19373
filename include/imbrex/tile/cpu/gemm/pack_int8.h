// Scales, rotates and rounds operands to int8 as it packs them.
//
// A block has 16 S steps of K, for an S of at most 16. Steps k, k + S, ... k + 15 S go through a Hadamard transform,
// which spreads outliers and changes no product. Whichever way an operand lies, those steps are in 16 different
// vectors, so the transform needs no shuffle. Its outputs make the quads 4 k to 4 k + 3: four bytes of one line each.
#pragma once

#include <cfloat>

#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

constexpr Index hadamard_size = 16;
constexpr float hadamard_gain = 4;  // of a vector's norm

// Nearly equal blocks, so that little of the last is padding.
inline Index int8_block_k(Index size_k) { return round_up(ceil_div(size_k, ceil_div(size_k, scale_k)), hadamard_size); }

// A panel's block, in words of four bytes: each line's step, each line's offset, and the quads with their lines
// adjacent.
template <Index Lines>
struct Int8Block {
  static constexpr Index steps = 0, offsets = Lines, quads = 2 * Lines;
  static constexpr Index bytes(Index block_k) { return round_up(Lines * (block_k + 8), 64); }
};

// x86 multiplies unsigned by signed bytes. A is then shifted up by 128, and B's offsets undo that in the sums.
enum class Bytes : std::uint8_t { plain, shifted, with_offsets };

// `Unit::accumulate` is needed for the offsets alone.
template <Index Lines, Bytes Kind, class Atom>
class Int8Packer {
 public:
  // A step of an operand whose lines are adjacent is read in runs of this many, which the prefetchers can follow.
  static constexpr Index group = round_up(192, Lines);

  static constexpr Packing packing() { return {Lines, group, Block::bytes, pack}; }

  // NOLINTNEXTLINE(readability-non-const-parameter)
  static void pack(const PackedMatrix& packed, PackTask task, PackTask next, float* scratch) {
    const Int8Packer packer(packed, task, scratch);
    packed.source.has_adjacent_lines() ? packer.pack_across_lines() : packer.pack_along_lines(next);
  }

 private:
  using Block = Int8Block<Lines>;
  using Steps = Floats[hadamard_size];

  // Describes some values before they are rounded. Their lanes are lines, or are still to be folded.
  struct Statistics {
    Floats largest = 0.F, signal = 0.F, sum = 0.F;
  };

  Int8Packer(const PackedMatrix& packed, PackTask task, float* scratch)
      : packed_(packed),
        source_(packed.source.matrix.from(task.block * packed.block_k, task.lines.first)),
        lines_(task.lines),
        block_(task.block),
        size_k_(packed.k_of(task.block)),
        spacing_(packed.block_k / hadamard_size),
        factors_(packed.scaling.factors + task.block * packed.block_k),
        weights_(packed.scaling.weights + task.block * packed.block_k),
        scratch_(scratch) {}

  // `read(i)` gives step i of the sixteen, and `spread(array, i)` an array's elements for it.
  template <class Read, class Spread>
  void rotate(Read read, Spread spread, Statistics& statistics, float* to) const {
    Steps v;
    Floats signals[2] = {statistics.signal, 0.F};
    unrolled<hadamard_size>([&](auto i) { v[i] = read(i); });
    if (packed_.sums != nullptr) {
      Floats sum = 0.F;
      if (const float* weights = packed_.scaling.sum_weights; weights != nullptr) {
        unrolled<hadamard_size>([&](auto i) { sum = fma(v[i], spread(weights + first_step(), i), sum); });
      } else {
        unrolled<hadamard_size>([&](auto i) { sum = sum + v[i]; });
      }
      statistics.sum = statistics.sum + sum;
    }
    unrolled<hadamard_size>([&](auto i) {
      v[i] = v[i] * spread(factors_, i);
      signals[i % 2] = fma(v[i] * spread(weights_, i), v[i], signals[i % 2]);
    });
    unrolled<4>([&](auto stage) {
      unrolled<hadamard_size / 2>([&](auto pair) {
        constexpr Index half = 1 << decltype(stage)::value, number = decltype(pair)::value;
        constexpr Index i = number / half * 2 * half + number % half;
        const Floats sum = v[i] + v[i + half];
        v[i + half] = v[i] - v[i + half];
        v[i] = sum;
      });
    });
    Floats largest[2] = {statistics.largest, 0.F};
    unrolled<hadamard_size>([&](auto i) {
      store(to + i * width, v[i]);
      largest[i % 2] = max(abs(v[i]), largest[i % 2]);
    });
    statistics.largest = max(largest[0], largest[1]);
    statistics.signal = fma(v[0], 0.F, signals[0] + signals[1]);  // NaN if any step is not finite
  }

  static Floats round_quad(const float* rotated, Floats scale) {
    constexpr float rounder = 0x1p23F + 128;  // leaves the nearest integer, plus 128, in the lowest byte
    constexpr std::uint32_t rest = 0x4b000000U ^ (Kind == Bytes::shifted ? 0 : 0x80808080U);
    const auto byte = [&](int i) { return to_bits(fma(load(rotated + Index{i} * width), scale, rounder)) << 8 * i; };
    return from_bits(byte(0) ^ byte(1) ^ byte(2) ^ byte(3) ^ rest);
  }

  Index first_step() const { return block_ * packed_.block_k; }

  float* words(Index line) const {
    return reinterpret_cast<float*>(packed_.at(lines_.first + line, block_)) + line % Lines;
  }

  // Records a vector of lines, and returns what each is multiplied by to make it whole. A line that holds an infinity
  // or NaN gets a step of NaN.
  Floats choose_scales(Index line, const Statistics& statistics) const {
    constexpr float top = 127;
    const Mask is_zero = statistics.largest == 0.F;
    const Floats largest = max(statistics.largest, 2 * top * FLT_MIN);  // whose step is normal
    const Floats step = where(statistics.signal >= 0.F, where(is_zero, 0.F, largest * (1 / top)), statistics.signal);
    const Index place = block_ * packed_.stride + lines_.first + line;
    store(words(line) + Block::steps, step * packed_.scaling.unit);
    store(packed_.steps + place, step * step);
    store(packed_.signal + place, statistics.signal * (hadamard_gain * hadamard_gain));
    if (packed_.sums != nullptr) store(packed_.sums + place, statistics.sum);
    return top / largest;
  }

  // `quad(k, j)` gives quad 4 k + j of a vector of lines.
  template <class Quad>
  void write_quads(Index line, Quad quad) const {
    float* to = words(line) + Block::quads;
    isa::Bits sums[4] = {};  // NOLINT(misc-const-correctness)
    for (Index k = 0; k < spacing_; ++k, to += 4 * Lines) {
      unrolled<4>([&](auto j) {
        const Floats bytes = quad(k, j);
        store(to + j * Lines, bytes);
        if constexpr (Kind == Bytes::with_offsets) Atom::accumulate(sums[j], Bits(0x80808080U).raw, to_bits(bytes).raw);
      });
    }
    store(words(line) + Block::offsets, from_bits(Bits(-(sums[0] + sums[1] + sums[2] + sums[3]))));
  }

  // The rest of the last panel.
  void clear_from(Index first_line) const {
    for (Index line = first_line; line % Lines != 0; line += width) {
      choose_scales(line, {});
      write_quads(line, [](Index /*k*/, Index /*j*/) { return Floats(0.F); });
    }
  }

  // A vector holds one step of several lines.
  void pack_across_lines() const {
    const Index vectors = ceil_div(lines_.count, width);
    Statistics statistics[group / width];
    with_elements(source_, [&](auto source) { rotate_across_lines(source, statistics); });
    for (Index vector = 0; vector < vectors; ++vector) round_across_lines(vector, statistics[vector]);
    clear_from(vectors * width);
  }

  template <class T>
  [[gnu::noinline]] IMBREX_FLATTEN void rotate_across_lines(Matrix<T> source, Statistics* statistics) const {
    const Int8Packer own = *this;  // which no store can change
    const float* centres = packed_.source.centre;
    const Index spacing = spacing_, jump = spacing * source.row_stride;
    for (Index k = 0; k < spacing; ++k) {
      const Index rows = ceil_div(size_k_ - k + spacing, spacing) - 1;
      const auto spread = [&](const float* array, Index i) { return Floats(array[k + i * spacing]); };
      for_each_cursor(0, lines_.count, [&](auto at) {
        const T* row = source.at(k, 0);
        const Floats centre = centres != nullptr ? at.load(centres + lines_.first) : Floats(0.F);
        const auto read = [&](Index i) {
          if (i >= rows) return Floats(0.F);
          prefetch(row, source.row_stride + at.column);
          const Floats x = at.load(row) - centre;
          if (i + 1 < rows) row += jump;
          return x;
        };
        own.rotate(read, spread, statistics[at.column / width],
                   own.scratch_ + (at.column * spacing + k * width) * hadamard_size);
      });
    }
  }

  IMBREX_FLATTEN void round_across_lines(Index vector, const Statistics& statistics) const {
    const Floats scales = choose_scales(vector * width, statistics);
    const float* rotated = scratch_ + vector * width * spacing_ * hadamard_size;
    write_quads(vector * width,
                [&](Index k, Index j) { return round_quad(rotated + (k * hadamard_size + 4 * j) * width, scales); });
  }

  // A vector holds several steps of one line. The quads are transposed once they are rounded.
  void pack_along_lines(PackTask next) const {
    const AnyMatrix source = source_.transposed();
    const Index block_k = packed_.block_k;
    float* staged = scratch_ + width * scale_k;
    Index line = 0;
    for (; line < lines_.count; line += width) {
      const Index count = lanes_from(line, lines_.count);
      const bool is_last = line + width >= lines_.count;
      const AnyMatrix ahead = is_last ? packed_.source.matrix.from(next.block * block_k, next.lines.first).transposed()
                                      : source.from(line + width, 0);
      if (source.is_float() && source.column_stride == 1 && count == width && size_k_ == block_k) {
        pack_vector_of_lines(source.from(line, 0).as<const float>(), line, ahead);
        continue;
      }
      if (count < width || size_k_ < block_k) std::fill_n(staged, width * block_k, 0.F);
      stage(source.from(line, 0), count, size_k_, staged, block_k);
      pack_vector_of_lines({staged, block_k, 1}, line, ahead);
    }
    clear_from(line);
  }

  [[gnu::noinline]] IMBREX_FLATTEN void pack_vector_of_lines(Matrix<const float> source, Index first_line,
                                                             AnyMatrix ahead) const {
    constexpr Index parts = hadamard_size / width;  // vectors to a spacing, at most
    const Int8Packer own = *this;
    const Index spacing = spacing_, ahead_step = spacing * ahead.element_bytes();
    const auto rotated = [&](Index line, Index part) {
      return own.scratch_ + (line * parts + part) * hadamard_size * width;
    };
    Floats largest[width], signal[width], sum[width];
    for (Index line = 0; line < width; ++line) {
      Statistics statistics;
      const char* next = static_cast<const char*>(ahead.data);
      const Index next_line = line * ahead.row_stride * ahead.element_bytes();
      for (Index k = 0; k < spacing; k += width) {
        const int count = lanes_from(k, spacing);
        const float* row = source.at(line, k);
        const auto read = [&](Index i) {
          prefetch(next, next_line + i * ahead_step);
          return load_first(row + i * spacing, count);
        };
        const auto spread = [&](const float* array, Index i) { return load(array + k + i * spacing); };
        if (const float* centre = packed_.source.centre; centre != nullptr) {
          const auto centred = [&](Index i) {
            return read(i) - load_first(centre + first_step() + k + i * spacing, count);
          };
          own.rotate(centred, spread, statistics, rotated(line, k / width));
        } else {
          own.rotate(read, spread, statistics, rotated(line, k / width));
        }
      }
      largest[line] = statistics.largest, signal[line] = statistics.signal, sum[line] = statistics.sum;
    }
    const Floats scales = choose_scales(first_line, {fold_each(MaxFold{}, largest), fold_each(SumFold{}, signal),
                                                     packed_.sums != nullptr ? fold_each(SumFold{}, sum) : 0.F});
    alignas(64) float scale_of[width];
    store(scale_of, scales);
    Floats quads[4][parts][width];
    for (Index part = 0; part * width < spacing; ++part) {
      for (Index j = 0; j < 4; ++j) {
        Floats square[width];
        unrolled<width>(
            [&](auto line) { square[line] = round_quad(rotated(line, part) + 4 * j * width, scale_of[line]); });
        transpose(square);
        unrolled<width>([&](auto k) { quads[j][part][k] = square[k]; });
      }
    }
    write_quads(first_line, [&](Index k, Index j) { return quads[j][k / width][k % width]; });
  }

  // Lane i of the result is the fold of vector i.
  template <class Fold>
  static Floats fold_each(Fold fold, Floats (&vectors)[width]) {
    transpose(vectors);
    Floats total = vectors[0];
    unrolled<width - 1>([&](auto i) { total = fold(total, vectors[i + 1]); });
    return total;
  }

  const PackedMatrix& packed_;
  AnyMatrix source_;
  Span lines_;
  Index block_, size_k_, spacing_;
  const float *factors_, *weights_;
  float* scratch_;
};

}  // namespace imbrex::tile::cpu
