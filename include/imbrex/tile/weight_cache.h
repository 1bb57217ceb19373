// What a CPU's matmuls ask of the place that keeps packed weights. resident_weights.h has the usual one.
#pragma once

#include "imbrex/tile/shared_memory.h"

namespace imbrex {

// Says where a weight lies, and what is made of it. It says nothing of the values, which may change at any time.
struct WeightKey {
  const void* data;
  Index rows, columns;
  int form;  // It tells apart the types of the source, the directions of the product, and the packed formats.

  bool has_source_of(const WeightKey& other) const {
    return data == other.data && rows == other.rows && columns == other.columns;
  }
};

// The cache only holds memory. It is the matmul that checks that the source is still what was packed. It takes the
// source's checksum at every use, unless the cache knows it.
// All its functions may be called from several threads at once.
class WeightCache {
 public:
  struct Found {
    SharedMemory packed;  // It may be null.
    bool is_worth_keeping = false;
    bool has_checksum = false;  // One that was noted for the source still holds.
    std::uint64_t checksum = 0;
  };

  virtual ~WeightCache() = default;

  // `fingerprint` comes from a few of the weight's values, and shows most changes at once.
  virtual Found find(const WeightKey& key, std::uint64_t fingerprint) noexcept = 0;

  // Returns memory for the weight, in place of any that it had, or null if there is no room. `find` gives it out only
  // after `publish`.
  virtual SharedMemory reserve(const WeightKey& key, Index bytes, bool is_larger_than_source) noexcept = 0;
  virtual void publish(const WeightKey& key, const SharedMemory& memory) noexcept = 0;

  // Lets a checksum serve later uses of its source, in any form, for as long as the cache's owner vouches for that.
  virtual void note_checksum(const WeightKey& key, std::uint64_t checksum) noexcept = 0;
};

}  // namespace imbrex
