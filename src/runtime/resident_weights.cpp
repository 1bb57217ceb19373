#include "imbrex/resident_weights.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>

#include "imbrex/runtime.h"

namespace imbrex {
namespace {

// A checksum holds for a thread if it was taken in a period that began no earlier than the thread's own. So threads
// that generate with one model at once do not undo each other's checks.
struct Period {
  Index number = 0;
  Index latest_number = 0, began = 0;  // A thread may leave its latest period, and come back to it.
};

thread_local Period period;
std::atomic<Index> periods_begun = 0;

}  // namespace

WeightCache::Found ResidentWeights::find(const WeightKey& key, std::uint64_t fingerprint) noexcept try {
  constexpr Index uses_between_sweeps = 256;
  const std::lock_guard<std::mutex> lock(mutex_);
  ++statistics_.uses;
  const std::optional<std::uint64_t> checksum = known_checksum(key, fingerprint);
  time_ += checksum ? 0 : 1;
  if (checksum ? statistics_.uses % (64 * uses_between_sweeps) == 0 : time_ % uses_between_sweeps == 0) sweep();
  Entry* const known = entry_of(key);
  Entry& entry = known != nullptr ? *known : entries_.emplace(key.data, Entry{})->second;
  entry.last_use = time_;
  if (known != nullptr && entry.fingerprint == fingerprint) {
    entry.was_reused = true;
    statistics_.found += entry.is_published ? 1 : 0;
    return {entry.is_published ? entry.memory : SharedMemory(), true, checksum.has_value(), checksum.value_or(0)};
  }
  const bool expects_reuse = std::exchange(entry.was_reused, false);
  entry.key = key;
  entry.fingerprint = fingerprint;
  entry.checked_in = 0;
  entry.is_published = false;
  if (!expects_reuse) free(entry);
  return {{}, expects_reuse, checksum.has_value(), checksum.value_or(0)};
} catch (const std::bad_alloc&) {
  return {};
}

// A full cache refuses the newcomer. Every step reads the weights in one order, so a cache that dropped its oldest
// would never find one.
SharedMemory ResidentWeights::reserve(const WeightKey& key, Index bytes, bool is_larger_than_source) noexcept try {
  const std::lock_guard<std::mutex> lock(mutex_);
  Entry* const known = entry_of(key);
  if (known == nullptr) return {};
  Entry& entry = *known;
  entry.is_published = false;
  // Fresh memory costs a page fault for each page, but another thread may still be reading the old.
  if (entry.bytes == bytes && entry.memory.has_one_owner()) return entry.memory;
  free(entry);
  // People quantise to save memory, and packed weights are several times as large as the blocks. Once those overflow
  // their part, the model is a large one, whose output layer alone would take gigabytes in two bytes a weight.
  const bool saves_memory = is_larger_than_source || (has_refused_quantized_ && bytes >= 2 * key.rows * key.columns);
  if (statistics_.bytes + bytes > most_bytes() / (saves_memory ? 8 : 1)) {
    has_refused_quantized_ |= is_larger_than_source;
    return {};
  }
  entry.memory = SharedMemory::allocate(bytes);
  entry.bytes = entry.memory ? bytes : 0;
  advise_huge_pages(entry.memory.get(), entry.bytes);
  statistics_.bytes += entry.bytes;
  return entry.memory;
} catch (const std::bad_alloc&) {
  return {};
}

void ResidentWeights::publish(const WeightKey& key, const SharedMemory& memory) noexcept {
  const std::lock_guard<std::mutex> lock(mutex_);
  Entry* const entry = entry_of(key);
  if (entry == nullptr || entry->memory.get() != memory.get()) return;
  entry->is_published = true;
  ++statistics_.published;
}

void ResidentWeights::note_checksum(const WeightKey& key, std::uint64_t checksum) noexcept {
  if (period.number == 0) return;
  const std::lock_guard<std::mutex> lock(mutex_);
  Entry* const entry = entry_of(key);
  if (entry == nullptr) return;
  for (auto [place, end] = entries_.equal_range(key.data); place != end; ++place) {
    if (place->second.key.has_source_of(key)) place->second.checked_in = 0;  // The latest checksum is the one to give.
  }
  entry->checksum = checksum;
  entry->checked_in = period.began;
}

Index ResidentWeights::set_period(Index number) {
  if (number != 0 && std::exchange(period.latest_number, number) != number) period.began = ++periods_begun;
  return std::exchange(period.number, number);
}

void ResidentWeights::distrust(const void* source) {
  const std::lock_guard<std::mutex> lock(mutex_);
  for (auto [place, end] = entries_.equal_range(source); place != end; ++place) place->second.checked_in = 0;
}

void ResidentWeights::set_share(double share) {
  {
    const std::lock_guard<std::mutex> lock(mutex_);
    share_ = share;
  }
  clear();
}

void ResidentWeights::clear() {
  const std::lock_guard<std::mutex> lock(mutex_);
  entries_.clear();
  statistics_.bytes = 0;
  has_refused_quantized_ = false;
  limit_expires_ = {};
}

ResidentWeights::Statistics ResidentWeights::statistics() const {
  const std::lock_guard<std::mutex> lock(mutex_);
  return statistics_;
}

ResidentWeights::Entry* ResidentWeights::entry_of(const WeightKey& key) {
  for (auto [place, end] = entries_.equal_range(key.data); place != end; ++place) {
    if (place->second.key.has_source_of(key) && place->second.key.form == key.form) return &place->second;
  }
  return nullptr;
}

std::optional<std::uint64_t> ResidentWeights::known_checksum(const WeightKey& key, std::uint64_t fingerprint) const {
  if (period.number == 0) return std::nullopt;
  for (auto [place, end] = entries_.equal_range(key.data); place != end; ++place) {
    const Entry& entry = place->second;
    if (entry.checked_in >= period.began && entry.fingerprint == fingerprint && entry.key.has_source_of(key))
      return entry.checksum;
  }
  return std::nullopt;
}

// Asking the system takes as long as a small matmul, so an answer serves for a while.
Index ResidentWeights::most_bytes() {
  if (const auto now = std::chrono::steady_clock::now(); now >= limit_expires_) {
    most_bytes_ = static_cast<Index>(share_ * static_cast<double>(free_bytes_() + statistics_.bytes));
    limit_expires_ = now + std::chrono::milliseconds(250);
  }
  return most_bytes_;
}

void ResidentWeights::free(Entry& entry) {
  statistics_.bytes -= std::exchange(entry.bytes, 0);
  entry.memory = {};
  entry.is_published = false;
}

// Nothing tells the cache that a weight was freed. One is taken to be gone once all the others could have been used
// several times. The upper bound holds the records of weights that are never seen again.
void ResidentWeights::sweep() {
  const Index patience = std::clamp<Index>(8 * static_cast<Index>(entries_.size()), 1 << 10, 1 << 16);
  for (auto place = entries_.begin(); place != entries_.end();) {
    const bool is_idle = time_ - place->second.last_use > patience;
    if (is_idle || (statistics_.bytes > 0 && statistics_.bytes > 2 * most_bytes())) free(place->second);
    place = is_idle ? entries_.erase(place) : std::next(place);
  }
}

}  // namespace imbrex
