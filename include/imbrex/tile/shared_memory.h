// Memory that lasts until its last owner lets go. Unlike std::shared_ptr, it can pass between shared libraries.
#pragma once

#include <atomic>
#include <new>
#include <utility>

#include "imbrex/tile/base.h"

namespace imbrex {

class SharedMemory {
 public:
  SharedMemory() = default;
  SharedMemory(const SharedMemory& other) : head_(other.head_) {
    if (head_ != nullptr) ++head_->owners;
  }
  SharedMemory(SharedMemory&& other) noexcept : head_(std::exchange(other.head_, nullptr)) {}
  SharedMemory& operator=(SharedMemory other) noexcept {
    std::swap(head_, other.head_);
    return *this;
  }
  ~SharedMemory() {
    if (head_ != nullptr && --head_->owners == 0) head_->free(head_);
  }

  // Returns memory that is aligned to 64 bytes, or none if there is no room.
  static SharedMemory allocate(Index bytes) noexcept {
    SharedMemory memory;
    if (void* place = ::operator new(sizeof(Head) + bytes, alignment, std::nothrow))
      memory.head_ = new (place) Head{{1}, [](Head* head) { ::operator delete(head, alignment); }};
    return memory;
  }

  explicit operator bool() const { return head_ != nullptr; }
  void* get() const { return head_ != nullptr ? head_ + 1 : nullptr; }
  bool has_one_owner() const { return head_ != nullptr && head_->owners == 1; }

 private:
  struct alignas(64) Head {
    std::atomic<Index> owners;
    void (*free)(Head*);  // It belongs to the library that allocated the memory.
  };

  static constexpr std::align_val_t alignment{alignof(Head)};

  Head* head_ = nullptr;
};

}  // namespace imbrex
