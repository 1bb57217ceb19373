#include <algorithm>
#include <new>

#include "imbrex/runtime.h"
#include "imbrex/tile/linux.h"

namespace imbrex {
namespace {

constexpr std::size_t huge_page = 2 << 20, cache_line = 64;
constexpr std::size_t most_kept = 64 << 20, most_kept_for_a_worker = 4 << 20;

// A block's size tells how it was aligned.
std::align_val_t alignment_of(std::size_t size) { return std::align_val_t{size >= huge_page ? huge_page : cache_line}; }

template <class Block>
void free_block(Block& block) {
  ::operator delete(block.memory, alignment_of(block.bytes));
  block = {};
}

// Returns the block's memory, which is new if the old was too small.
template <class Block>
void* reserve(Block& block, std::size_t bytes) {
  if (block.memory != nullptr && block.bytes >= bytes) return block.memory;
  // On one huge page, a packed block covers the sets of L2 evenly; on small ones, wherever they fall.
  const std::size_t alignment = bytes >= huge_page / 8 ? huge_page : cache_line;
  const std::size_t size = (std::max(bytes, cache_line) + alignment - 1) / alignment * alignment;
  free_block(block);
  if (size < bytes) throw std::bad_alloc();
  block.memory = ::operator new(size, alignment_of(size));
  block.bytes = size;
  advise_huge_pages(block.memory, size);
  return block.memory;
}

}  // namespace

void advise_huge_pages(void* memory, std::size_t bytes) {
  const std::size_t skipped = -reinterpret_cast<std::uintptr_t>(memory) % huge_page;
  if (bytes >= skipped + huge_page)
    tile::on_linux::advise_huge_pages(static_cast<char*>(memory) + skipped, (bytes - skipped) / huge_page * huge_page);
}

void page_out(void* memory, std::size_t bytes) { tile::on_linux::page_out(memory, bytes); }

void* HostWorkspace::take(std::size_t bytes) {
  if (taken_ == blocks_.size()) blocks_.emplace_back();
  void* memory = reserve(blocks_[taken_], bytes);
  ++taken_;
  return memory;
}

void* HostWorkspace::take_for_workers(int workers, std::size_t bytes_each) {
  if (scratch_lent_at_ || bytes_each > most_kept_for_a_worker) return take(workers * bytes_each);
  void* memory = reserve(scratch_, workers * bytes_each);
  scratch_lent_at_ = taken_;
  return memory;
}

void HostWorkspace::give_back() noexcept {
  if (scratch_lent_at_ == taken_) return scratch_lent_at_.reset();
  --taken_;
  std::size_t kept = 0;
  for (std::size_t i = taken_; i < blocks_.size(); ++i) kept += blocks_[i].bytes;
  if (kept > most_kept) free_block(blocks_[taken_]);
}

void HostWorkspace::release() noexcept {
  for (; blocks_.size() > taken_; blocks_.pop_back()) free_block(blocks_.back());
  if (!scratch_lent_at_) free_block(scratch_);
}

}  // namespace imbrex
