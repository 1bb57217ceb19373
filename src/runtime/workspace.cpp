#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <new>

#include "imbrex/runtime.h"

namespace imbrex {
namespace {

constexpr std::size_t huge_page = 2 << 20, cache_line = 64;
constexpr std::size_t most_kept = 64 << 20;

}  // namespace

void advise_huge_pages([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_HUGEPAGE
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(memory) % huge_page;
  if (bytes >= skipped + huge_page) {
    madvise(static_cast<char*>(memory) + skipped, (bytes - skipped) / huge_page * huge_page, MADV_HUGEPAGE);
  }
#endif
}

void page_out([[maybe_unused]] void* memory, [[maybe_unused]] std::size_t bytes) {
#ifdef MADV_PAGEOUT
  const std::size_t before = reinterpret_cast<std::uintptr_t>(memory) % sysconf(_SC_PAGESIZE);
  madvise(static_cast<char*>(memory) - before, before + bytes, MADV_PAGEOUT);
#endif
}

void* HostWorkspace::take(std::size_t bytes) {
  if (taken_ == blocks_.size()) blocks_.emplace_back();
  Block& block = blocks_[taken_];
  if (block.memory == nullptr || block.bytes < bytes) {
    // On one huge page, a packed block covers the sets of L2 evenly; on small ones, wherever they fall.
    const std::size_t alignment = bytes >= huge_page / 8 ? huge_page : cache_line;
    const std::size_t size = (std::max(bytes, cache_line) + alignment - 1) / alignment * alignment;
    std::free(block.memory);
    block = {};
    if (size < bytes || posix_memalign(&block.memory, alignment, size) != 0) throw std::bad_alloc();
    block.bytes = size;
    advise_huge_pages(block.memory, size);
  }
  ++taken_;
  return block.memory;
}

void HostWorkspace::give_back() noexcept {
  --taken_;
  std::size_t kept = 0;
  for (std::size_t i = taken_; i < blocks_.size(); ++i) kept += blocks_[i].bytes;
  if (kept > most_kept) {
    std::free(blocks_[taken_].memory);
    blocks_[taken_] = {};
  }
}

void HostWorkspace::release() noexcept {
  for (; blocks_.size() > taken_; blocks_.pop_back()) std::free(blocks_.back().memory);
}

}  // namespace imbrex
