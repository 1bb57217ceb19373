// Finds out whether a weight still has the values that were packed.
//
// PyTorch does not tell: a write through `.data` or NumPy changes neither address nor version. So a use of a kept
// weight reads its source once, unless the cache remembers its checksum. Each step of the checksum can be undone, so a
// change of any one word always shows. Other changes go unseen about once in 2^32 at worst.
#pragma once

#include <atomic>

#include "imbrex/tile/cpu/prefetcher.h"
#include "imbrex/tile/cpu/tasks.h"

namespace imbrex::tile::cpu {

// The sum of its pieces' checksums is a source's checksum, so threads may take the pieces in any order.
class CheckedBytes {
 public:
  static constexpr Index piece_bytes = 8 << 10;

  // A quantised weight may have its scales apart. Their pieces come after the others.
  CheckedBytes(const void* data, Index bytes, const void* scales = nullptr, Index scale_bytes = 0)
      : data_(static_cast<const char*>(data)),
        scales_(static_cast<const char*>(scales)),
        bytes_(bytes),
        scale_bytes_(scale_bytes) {}

  const void* data() const { return data_; }
  Index pieces() const { return data_pieces() + ceil_div(scale_bytes_, piece_bytes); }

  std::uint64_t checksum_of(Span pieces) const {
    std::uint64_t total = 0;
    for (Index piece = pieces.first; piece < pieces.end(); ++piece) total += checksum_of_pieces<1>(piece, 0);
    return total;
  }

  // A core reads several long streams faster than one, so it takes a piece from each quarter of the source at once.
  std::uint64_t checksum(const Context& context) const {
    constexpr Index streams = 4;
    const Index length = bytes_ / piece_bytes / streams;
    std::atomic<std::uint64_t> total = 0;
    for_each_span(context, pieces() - streams * length, 2 * streams, piece_bytes / 8, [&](Span some) {
      total.fetch_add(checksum_of({streams * length + some.first, some.count}), std::memory_order_relaxed);
    });
    for_each_span(context, length, 2, streams * piece_bytes / 8, [&](Span some) {
      std::uint64_t sum = 0;
      for (Index piece = some.first; piece < some.end(); ++piece) sum += checksum_of_pieces<streams>(piece, length);
      total.fetch_add(sum, std::memory_order_relaxed);
    });
    return total;
  }

  // Reads a few words from all over the source, which an optimiser's step will have changed.
  std::uint64_t fingerprint() const {
    std::uint64_t total = 0;
    for (Index place = 0; place < samples; ++place) {
      std::uint64_t words[4] = {};
      if (bytes_ - sample(place) >= Index{sizeof words}) {
        std::memcpy(words, data_ + sample(place), sizeof words);
      } else {
        std::copy(data_ + sample(place), data_ + bytes_, reinterpret_cast<char*>(words));
      }
      // The sum has no chain through the words, so the next sample is asked for before this one has come.
      for (Index i = 0; i < 4; ++i) total += scrambled(words[i] + 4 * place + i);
    }
    return total;
  }

  // The samples are seldom in a cache, so a caller that has other work can ask for them early.
  void prefetch_fingerprint() const {
    for (Index place = 0; place < samples; ++place) prefetch(data_, sample(place));
  }

  void look_ahead(Prefetcher& prefetcher, Span pieces) const {
    if (pieces.count == 0) return;
    const Run run = run_from(pieces.first);
    prefetcher.add_bytes(run.first, std::min(run.bytes, pieces.count * piece_bytes));
  }

 private:
  static constexpr Index chains = 8, group_bytes = chains * sizeof(isa::Bits);

  static constexpr Index samples = 4;

  struct Run {
    const char* first;
    Index bytes;
  };

  Index data_pieces() const { return ceil_div(bytes_, piece_bytes); }

  // Returns the memory from the start of a piece to the end of its array.
  Run run_from(Index piece) const {
    if (piece < data_pieces()) return {data_ + piece * piece_bytes, bytes_ - piece * piece_bytes};
    const Index skipped = (piece - data_pieces()) * piece_bytes;
    return {scales_ + skipped, scale_bytes_ - skipped};
  }

  Index sample(Index place) const { return bytes_ / (2 * samples) * (2 * place + 1) / 64 * 64; }

  static std::uint64_t scrambled(std::uint64_t x) {
    x *= 0xd1342543de82ef95U;
    return (x ^ x >> 29) * 0xaf251af3b0f025b5U;
  }

  // A multiplication carries a change only upwards, so a rotation between the two brings the top bits down.
  static Bits absorbed(Bits state, Bits words) {
    state = state + words * 0x9e3779b1U;
    return (state << 15 | state >> 17) * 0x2c9277b5U;
  }

  // Returns the sum for `Count` pieces that are `apart` from each other. Only a single one may be short.
  template <Index Count>
  IMBREX_FLATTEN std::uint64_t checksum_of_pieces(Index first, Index apart) const {
    const Run run = run_from(first);
    const char* next = run.first;
    Index left = std::min(piece_bytes, run.bytes);
    isa::Bits states[Count][chains] = {};
    const auto absorb_group = [&](auto piece, const char* group) {
      unrolled<chains>([&](auto i) {
        isa::Bits words;
        std::memcpy(&words, group + i * sizeof words, sizeof words);
        states[piece][i] = absorbed(states[piece][i], words).raw;
      });
    };
    for (; left >= group_bytes; left -= group_bytes, next += group_bytes)
      unrolled<Count>([&](auto piece) { absorb_group(piece, next + piece * apart * piece_bytes); });
    if (left > 0) {
      char last[group_bytes] = {};
      std::memcpy(last, next, left);
      absorb_group(std::integral_constant<Index, 0>{}, last);
    }
    std::uint64_t sum = 0;
    unrolled<Count>([&](auto piece) {
      Bits lanes = 0U;
      unrolled<chains>([&](auto i) { lanes = absorbed(lanes, states[piece][i]); });
      std::uint64_t words[width / 2], total = scrambled(first + piece * apart + 1);
      std::memcpy(words, &lanes.raw, sizeof words);
      for (const std::uint64_t word : words) total = scrambled(total + word);
      sum += total;
    });
    return sum;
  }

  const char *data_, *scales_;
  Index bytes_, scale_bytes_;
};

// One task's share of a checksum, which it takes in slices between the panels of its product. A product hardly uses
// memory, so a slice that is fetched during one panel and read after it costs little.
class ChecksumInSlices {
 public:
  ChecksumInSlices(const CheckedBytes& source, Span pieces, Index slices)
      : source_(source), pieces_(pieces), slices_(slices) {}

  void look_ahead(Prefetcher& prefetcher) const { source_.look_ahead(prefetcher, slice()); }

  void read_slice() {
    total_ += source_.checksum_of(slice());
    ++done_;
  }

  std::uint64_t total() const { return total_; }

 private:
  Span slice() const {
    const Index first = share(pieces_.count, slices_, done_);
    return {pieces_.first + first, share(pieces_.count, slices_, done_ + 1) - first};
  }

  const CheckedBytes& source_;
  Span pieces_;
  Index slices_, done_ = 0;
  std::uint64_t total_ = 0;
};

}  // namespace imbrex::tile::cpu
