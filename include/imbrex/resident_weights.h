// Keeps packed weights between calls, within a limit. Put one in `Context::weight_cache`.
#pragma once

#include <chrono>
#include <mutex>
#include <optional>
#include <unordered_map>

#include "imbrex/tensor.h"
#include "imbrex/tile/weight_cache.h"

namespace imbrex {

// Returns the memory that the system could still give this process, on Linux within the limits of its control groups.
IMBREX_API Index free_memory_bytes();

// A weight is kept once it has been met twice with the same values. So a weight that changes after each use, as in
// plain training, takes no memory. One that is read again before it changes, as under checkpointing or gradient
// accumulation, is kept from its first use in every later step.
class IMBREX_API ResidentWeights final : public WeightCache {
 public:
  struct Statistics {
    Index bytes = 0;      // So many bytes are kept now.
    Index uses = 0;       // It counts the uses of any weight that could be kept.
    Index published = 0;  // It counts the times that a weight was packed into kept memory.
    Index found = 0;      // It counts the uses that were given a packed weight.
  };

  // It takes at most `share` of the memory that would be free without it. If the rest of the program then grows until
  // that is twice as much, it drops weights. Quantised weights are kept only within an eighth of the share.
  // Once one has found no room there, so are all 16-bit forms, until `clear`.
  explicit ResidentWeights(double share = 0.25, Index (*free_bytes)() = free_memory_bytes)
      : share_(share), free_bytes_(free_bytes) {}

  Found find(const WeightKey& key, std::uint64_t fingerprint) noexcept override;
  SharedMemory reserve(const WeightKey& key, Index bytes, bool is_larger_than_source) noexcept override;
  void publish(const WeightKey& key, const SharedMemory& memory) noexcept override;
  void note_checksum(const WeightKey& key, std::uint64_t checksum) noexcept override;

  // Starts a period on the calling thread, and returns the number of the one before. The caller promises that within a
  // period no weight changes in only a few places, so a source's checksum is taken once. Zero promises nothing.
  static Index set_period(Index number);
  void distrust(const void* source);  // Its checksum is taken again at its next use.

  void set_share(double share);  // This also clears the cache.
  void clear();
  Statistics statistics() const;

  // A process that may fork holds the cache from before a fork until after it, in both parent and child.
  void lock() { mutex_.lock(); }
  void unlock() { mutex_.unlock(); }

 private:
  struct Entry {
    WeightKey key{};
    std::uint64_t fingerprint = 0, checksum = 0;
    Index checked_in = 0;  // The period in which the checksum was taken began at this time.
    Index last_use = 0;
    bool was_reused = false;  // It has been used again with the present fingerprint.
    bool is_published = false;
    SharedMemory memory;
    Index bytes = 0;
  };

  Entry* entry_of(const WeightKey& key);
  std::optional<std::uint64_t> known_checksum(const WeightKey& key, std::uint64_t fingerprint) const;
  Index most_bytes();
  void free(Entry& entry);
  void sweep();

  mutable std::mutex mutex_;
  std::unordered_multimap<const void*, Entry> entries_;  // The key is the source's address.
  Index time_ = 0;  // It counts the uses whose checksum was not known, so a whole period is like one step.
  double share_;
  Index (*free_bytes_)();
  Index most_bytes_ = 0;
  bool has_refused_quantized_ = false;
  std::chrono::steady_clock::time_point limit_expires_;
  Statistics statistics_;
};

}  // namespace imbrex
