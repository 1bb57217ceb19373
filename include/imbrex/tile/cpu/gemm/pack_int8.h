// Scales, rotates and rounds operands to int8 as it packs them.
//
// A block has 16 S steps of K, for the least S that holds them. Steps k, k + S, ... k + 15 S go through a Hadamard
// transform, which spreads outliers and changes no product. Whichever way an operand lies, those steps are in 16
// different vectors, so the transform needs no shuffle. Its outputs make the quads 4 k to 4 k + 3: four bytes of one
// line each.
#pragma once

#include <cfloat>

#include "imbrex/tile/cpu/gemm/micro_kernel.h"
#include "imbrex/tile/cpu/gemm/micro_kernel_record.h"
#include "imbrex/tile/cpu/stage.h"
#include "imbrex/tile/reductions.h"

namespace imbrex::tile::cpu {

constexpr Index hadamard_size = 16;
constexpr float hadamard_gain = 4;  // The transform multiplies a vector's norm by this.

// Nearly equal blocks, so that little of the last is padding.
inline Index int8_block_k(Index size_k) { return round_up(ceil_div(size_k, ceil_div(size_k, scale_k)), hadamard_size); }

// Returns how many quads a line has in a block with this many steps.
inline Index int8_quads(Index size_k) { return round_up(size_k, hadamard_size) / 4; }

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
  // A step of an operand whose lines are adjacent is fetched in runs of this many. L2 holds two tasks' values.
  static constexpr Index group = round_up(std::max(96, 12 * width), Lines);

  static constexpr Packing packing() { return {Lines, group, Block::bytes, pack}; }

  // NOLINTNEXTLINE(readability-non-const-parameter)
  static void pack(const PackedMatrix& packed, PackTask task, PackTask next, float* scratch) {
    const Int8Packer packer(packed, task, scratch);
    if (!packed.source.has_adjacent_lines()) return packer.pack_along_lines(next);
    with_elements(packer.source_, [&](auto source) { packer.pack_across_lines(source, next); });
  }

 private:
  using Block = Int8Block<Lines>;
  using Steps = Floats[hadamard_size];

  // Describes some values before they are rounded. Their lanes are lines, or are still to be folded.
  struct Statistics {
    Floats largest = 0.F, signal = 0.F, sum = 0.F;
  };

  // Holds what sixteen steps are multiplied by, side by side so that the transform needs one pointer for them all.
  // Steps past the end have zeros. `Number` is a float for all lanes, or a vector with a step in each lane.
  template <class Number>
  struct Multipliers {
    Number factors[hadamard_size], weights[hadamard_size], sum_weights[hadamard_size];
  };

  Int8Packer(const PackedMatrix& packed, PackTask task, float* scratch)
      : packed_(packed),
        source_(packed.source.matrix.from(task.block * packed.block_k, task.lines.first)),
        lines_(task.lines),
        block_(task.block),
        size_k_(packed.k_of(task.block)),
        spacing_(ceil_div(size_k_, hadamard_size)),
        scratch_(scratch) {}

  // Balances and transforms sixteen steps in place.
  template <class Number>
  IMBREX_DISSOLVE static void rotate(Steps& v, const Multipliers<Number>& by, bool sums, Statistics& statistics) {
    if (sums) {
      Floats totals[2] = {statistics.sum, 0.F};
      unrolled<hadamard_size>([&](auto i) { totals[i % 2] = fma(v[i], by.sum_weights[i], totals[i % 2]); });
      statistics.sum = totals[0] + totals[1];
    }
    Floats signals[2] = {statistics.signal, 0.F};
    unrolled<hadamard_size>([&](auto i) {
      v[i] = v[i] * by.factors[i];
      signals[i % 2] = fma(v[i] * by.weights[i], v[i], signals[i % 2]);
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
    unrolled<hadamard_size>([&](auto i) { largest[i % 2] = max(abs(v[i]), largest[i % 2]); });
    statistics.largest = max(largest[0], largest[1]);
    statistics.signal = fma(v[0], 0.F, signals[0] + signals[1]);  // NaN if any step is not finite
  }

  static Floats round_quad(Floats first, Floats second, Floats third, Floats fourth, Floats scale) {
    constexpr float rounder = 0x1p23F + 128;  // Adding it leaves the nearest integer, plus 128, in the lowest byte.
    constexpr std::uint32_t rest = 0x4b000000U ^ (Kind == Bytes::shifted ? 0 : 0x80808080U);
    const auto byte = [&](Floats x, int i) { return to_bits(fma(x, scale, rounder)) << 8 * i; };
    return from_bits(byte(first, 0) ^ byte(second, 1) ^ byte(third, 2) ^ byte(fourth, 3) ^ rest);
  }

  // The largest value of a line becomes `top`. A tiny one counts as a value whose step is still normal.
  static constexpr float top = 127;
  static Floats not_tiny(Floats largest) { return max(largest, 2 * top * FLT_MIN); }
  static Floats scale_for(Floats largest) { return top / not_tiny(largest); }

  Index first_step() const { return block_ * packed_.block_k; }
  AnyMatrix source_of(PackTask task) const {
    return packed_.source.matrix.from(task.block * packed_.block_k, task.lines.first);
  }

  float* words(Index line) const {
    return reinterpret_cast<float*>(packed_.at(lines_.first + line, block_)) + line % Lines;
  }

  // Records a vector of lines. A line that holds an infinity or NaN gets a step of NaN.
  void record(Index line, const Statistics& statistics) const {
    const Floats finite_step = where(statistics.largest == 0.F, 0.F, not_tiny(statistics.largest) * (1 / top));
    const Floats step = where(statistics.signal >= 0.F, finite_step, statistics.signal);
    const Index place = block_ * packed_.stride + lines_.first + line;
    store(words(line) + Block::steps, step * packed_.scaling.unit);
    store(packed_.steps + place, step * step);
    store(packed_.signal + place, statistics.signal * (hadamard_gain * hadamard_gain));
    if (packed_.sums != nullptr) store(packed_.sums + place, statistics.sum);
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
    for (Index k = 4 * spacing_; k < packed_.block_k / 4; ++k, to += Lines) store(to, 0.F);  // All is then defined.
    store(words(line) + Block::offsets, from_bits(Bits(-(sums[0] + sums[1] + sums[2] + sums[3]))));
  }

  // The rest of the last panel.
  void clear_from(Index first_line) const {
    for (Index line = first_line; line % Lines != 0; line += width) {
      record(line, {});
      write_quads(line, [](Index /*k*/, Index /*j*/) { return Floats(0.F); });
    }
  }

  // Each transform of a block takes these rows of the source, and these multipliers.
  template <class T>
  struct StepTables {
    const T* rows[scale_k / hadamard_size][hadamard_size];
    Multipliers<float> by[scale_k / hadamard_size];
  };

  template <class T>
  void fill(StepTables<T>& tables, Matrix<T> source) const {
    static constexpr T zeros[group] = {};
    const Scaling scaling = packed_.scaling;
    for (Index k = 0; k < spacing_; ++k) {
      Multipliers<float>& by = tables.by[k];
      for (Index i = 0; i < hadamard_size; ++i) {
        const Index own = k + i * spacing_, step = first_step() + own;
        const bool exists = own < size_k_;
        tables.rows[k][i] = exists ? source.at(own, 0) : zeros;
        by.factors[i] = exists ? scaling.factors[step] : 0;
        by.weights[i] = exists ? scaling.weights[step] : 0;
        by.sum_weights[i] = !exists ? 0 : scaling.sum_weights != nullptr ? scaling.sum_weights[step] : 1;
      }
    }
  }

  // A vector holds one step of several lines. They are taken in strips of one cache line, so that the rotated values
  // stay in L1 until their scales are known. Meanwhile the next task's rows are fetched, in the order of memory.
  template <class T>
  [[gnu::noinline]] IMBREX_FLATTEN void pack_across_lines(Matrix<T> source, PackTask next) const {
    constexpr Index strip = 64 / sizeof(T), cache_lines = hadamard_size * width / strip;  // A transform reads these.
    StepTables<T> tables;
    fill(tables, source);
    Prefetcher ahead;
    ahead.add(source_of(next), packed_.k_of(next.block), next.lines.count);
    for (Index first = 0; first < lines_.count; first += strip) {
      const Index end = std::min(first + strip, lines_.count);
      const auto rotated = [&](Index line, Index k) {
        return scratch_ + ((line - first) * spacing_ + k * width) * hadamard_size;
      };
      Statistics statistics[strip / width];
      for (Index k = 0; k < spacing_; ++k) {
        for_each_cursor(first, end, [&](auto at) {
          ahead.fetch(cache_lines - cache_lines / 8);
          rotate_across_lines(at, tables, k, statistics[(at.column - first) / width], rotated(at.column, k));
        });
      }
      for (Index line = first; line < end; line += width) {
        const Statistics& own = statistics[(line - first) / width];
        record(line, own);
        const Floats scales = scale_for(own.largest);
        const float* from = rotated(line, 0);
        write_quads(line, [&](Index k, Index j) {
          if (j == 0) ahead.fetch(ceil_div(cache_lines, 4));
          const auto output = [&](Index i) { return load(from + (k * hadamard_size + 4 * j + i) * width); };
          return round_quad(output(0), output(1), output(2), output(3), scales);
        });
      }
    }
    clear_from(round_up(lines_.count, width));
  }

  template <class Cursor, class T>
  IMBREX_DISSOLVE void rotate_across_lines(Cursor at, const StepTables<T>& tables, Index k, Statistics& statistics,
                                           float* to) const {
    Steps v;
    unrolled<hadamard_size>([&](auto i) {
      const T* row = tables.rows[k][i];
      hide(row);  // Otherwise the compiler would load them all before the loop, and spill them.
      v[i] = at.load(row);
    });
    if (const float* centres = packed_.source.centre; centres != nullptr) {
      const Floats centre = at.load(centres + lines_.first);
      unrolled<hadamard_size>([&](auto i) { v[i] = v[i] - centre; });
    }
    const Multipliers<float>* by = &tables.by[k];
    hide(by);
    rotate(v, *by, packed_.sums != nullptr, statistics);
    unrolled<hadamard_size>([&](auto i) { store(to + i * width, v[i]); });
  }

  // A vector holds several steps of one line, so a line's block takes at most this many transforms.
  static constexpr Index parts = hadamard_size / width;

  struct LineTables {
    Multipliers<Floats> by[parts];
    Steps centres[parts];
  };

  void fill(LineTables& tables) const {
    const Scaling scaling = packed_.scaling;
    for (Index k = 0; k < spacing_; k += width) {
      for (Index i = 0; i < hadamard_size; ++i) {
        const Index own = std::min(k + i * spacing_, size_k_);
        const int count = std::min(lanes_from(k, spacing_), lanes_from(own, size_k_));
        const auto steps_of = [&](const float* array) { return load_first(array + first_step() + own, count); };
        Multipliers<Floats>& by = tables.by[k / width];
        by.factors[i] = steps_of(scaling.factors), by.weights[i] = steps_of(scaling.weights);
        by.sum_weights[i] =
            scaling.sum_weights != nullptr ? steps_of(scaling.sum_weights) : where(first_lanes(count), 1.F, 0.F);
        if (packed_.source.centre != nullptr) tables.centres[k / width][i] = steps_of(packed_.source.centre);
      }
    }
  }

  void pack_along_lines(PackTask next) const {
    const AnyMatrix source = source_.transposed();
    const Index padded = spacing_ * hadamard_size;
    LineTables tables;
    fill(tables);
    Index line = 0;
    for (; line < lines_.count; line += width) {
      const Index count = lanes_from(line, lines_.count);
      Prefetcher ahead;
      if (line + width < lines_.count) {
        ahead.add(source.from(line + width, 0), lanes_from(line + width, lines_.count), size_k_);
      } else {
        ahead.add(source_of(next), packed_.k_of(next.block), lanes_from(0, next.lines.count));
      }
      Matrix<const float> lines{scratch_, padded, 1};
      if (source.is_float() && source.column_stride == 1 && size_k_ == padded) {
        lines = source.from(line, 0).as<const float>();
      } else {
        if (size_k_ < padded) std::fill_n(scratch_, count * padded, 0.F);
        stage(source.from(line, 0), count, size_k_, scratch_, padded);
      }
      pack_vector_of_lines(lines, {line, count}, tables, ahead);
    }
    clear_from(line);
  }

  // Each line is rounded as soon as it is rotated, from registers if they hold it. Its quads are then transposed.
  [[gnu::noinline]] IMBREX_FLATTEN void pack_vector_of_lines(Matrix<const float> source, Span lines,
                                                             const LineTables& line_tables, Prefetcher& ahead) const {
    const Index spacing = spacing_, used_parts = parts == 1 ? 1 : ceil_div(spacing, width);
    const bool sums = packed_.sums != nullptr, has_centre = packed_.source.centre != nullptr;
    Floats quads[parts][4][width], largest = 0.F, signal[width], sum[width];
    for (Index line = 0; line < lines.count; ++line) {
      ahead.fetch(spacing + 1);  // That covers a line's block in float, which seldom starts at a cache line.
      const LineTables* tables = &line_tables;
      hide(tables);  // Otherwise the compiler would load them all before the loop, and spill them.
      Statistics statistics;
      Steps rotated[parts];  // NOLINT(misc-const-correctness)
      for (Index part = 0; part < used_parts; ++part) {
        const int count = lanes_from(part * width, spacing);
        const float* from = source.at(line, 0) + part * width;
        Steps v;
        unrolled<hadamard_size>([&](auto i) {
          v[i] = load_first(from, count);
          if (i + 1 < hadamard_size) from += spacing;
          hide(from);
        });
        if (has_centre) unrolled<hadamard_size>([&](auto i) { v[i] = v[i] - tables->centres[part][i]; });
        rotate(v, tables->by[part], sums, statistics);
        unrolled<hadamard_size>([&](auto i) { rotated[part][i] = v[i]; });
      }
      const Floats line_largest = fold_lanes(MaxFold{}, statistics.largest), scale = scale_for(line_largest);
      largest = where(Bits::lane_numbers() == static_cast<std::uint32_t>(line), line_largest, largest);
      signal[line] = statistics.signal, sum[line] = statistics.sum;
      for (Index part = 0; part < used_parts; ++part) {
        const Steps& v = rotated[part];
        unrolled<4>([&](auto j) {
          quads[part][j][line] = round_quad(v[4 * j], v[4 * j + 1], v[4 * j + 2], v[4 * j + 3], scale);
        });
      }
    }
    for (Index line = lines.count; line < width; ++line) {
      signal[line] = sum[line] = 0.F;
      for (Index i = 0; i < 4 * used_parts; ++i) quads[i / 4][i % 4][line] = 0.F;
    }
    record(lines.first, {largest, fold_each(SumFold{}, signal), sums ? fold_each(SumFold{}, sum) : 0.F});
    for (Index i = 0; i < 4 * used_parts; ++i) transpose(quads[i / 4][i % 4]);
    write_quads(lines.first, [&](std::size_t k, Index j) { return quads[k / width][j][k % width]; });
  }

  const PackedMatrix& packed_;
  AnyMatrix source_;
  Span lines_;
  Index block_, size_k_, spacing_;
  float* scratch_;
};

}  // namespace imbrex::tile::cpu
