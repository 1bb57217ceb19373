// What a CPU's matmuls ask of the place that keeps packed weights. resident_weights.h has the usual one.
#pragma once

#include <memory>
#include <tuple>

#include "imbrex/tile/base.h"

namespace imbrex {

// Says where a weight lies, and what is made of it. It says nothing of the values, which may change at any time.
struct WeightKey {
  const void* data;
  Index rows, columns;
  int form;  // tells apart the types of the source, the directions of the product, and the packed formats

  bool operator<(const WeightKey& other) const {
    return std::tuple(reinterpret_cast<std::uintptr_t>(data), rows, columns, form) <
           std::tuple(reinterpret_cast<std::uintptr_t>(other.data), other.rows, other.columns, other.form);
  }
};

// The cache only holds memory. It is the matmul that checks, at every use, that the source is still what was packed.
// All its functions may be called from several threads at once.
class WeightCache {
 public:
  using Memory = std::shared_ptr<void>;  // is aligned to 64 bytes

  struct Found {
    Memory packed;  // or null
    bool is_worth_keeping = false;
  };

  virtual ~WeightCache() = default;

  // `fingerprint` comes from a few of the weight's values, and shows most changes at once.
  virtual Found find(const WeightKey& key, std::uint64_t fingerprint) = 0;

  // Returns memory for the weight, in place of any that it had, or null if there is no room. `find` gives it out only
  // after `publish`.
  virtual Memory reserve(const WeightKey& key, Index bytes, bool is_larger_than_source) = 0;
  virtual void publish(const WeightKey& key, const Memory& memory) = 0;
};

}  // namespace imbrex
