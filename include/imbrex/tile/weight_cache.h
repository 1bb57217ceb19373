// What a CPU's matmuls ask of the place that keeps packed weights. resident_weights.h has the usual one.
#pragma once

#include <memory>
#include <optional>

#include "imbrex/tile/base.h"

namespace imbrex {

// Says where a weight lies, and what is made of it. It says nothing of the values, which may change at any time.
struct WeightKey {
  const void* data;
  Index rows, columns;
  int form;  // tells apart the types of the source, the directions of the product, and the packed formats

  bool has_source_of(const WeightKey& other) const {
    return data == other.data && rows == other.rows && columns == other.columns;
  }
};

// The cache only holds memory. It is the matmul that checks that the source is still what was packed. It takes the
// source's checksum at every use, unless the cache knows it.
// All its functions may be called from several threads at once.
class WeightCache {
 public:
  using Memory = std::shared_ptr<void>;  // is aligned to 64 bytes

  struct Found {
    Memory packed;  // or null
    bool is_worth_keeping = false;
    std::optional<std::uint64_t> checksum = {};  // of the source, if one that was noted still holds
  };

  virtual ~WeightCache() = default;

  // `fingerprint` comes from a few of the weight's values, and shows most changes at once.
  virtual Found find(const WeightKey& key, std::uint64_t fingerprint) = 0;

  // Returns memory for the weight, in place of any that it had, or null if there is no room. `find` gives it out only
  // after `publish`.
  virtual Memory reserve(const WeightKey& key, Index bytes, bool is_larger_than_source) = 0;
  virtual void publish(const WeightKey& key, const Memory& memory) = 0;

  // Lets a checksum serve later uses of its source, in any form, for as long as the cache's owner vouches for that.
  virtual void note_checksum(const WeightKey& key, std::uint64_t checksum) = 0;
};

}  // namespace imbrex
