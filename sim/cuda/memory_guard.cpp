#include "sim/cuda/memory_guard.h"

#include <cstring>

#include "sim/cuda/memory.h"

namespace imbrex::sim::cuda {
namespace {

template <class T>
void allow(const T* data, Index count) {
  if (data != nullptr) device().memory.push_back({data, count * sizeof(T)});
}

template <class... Views>
void allow_views(const Views&... views) {
  (allow(static_cast<const char*>(views.data), views.bytes), ...);
}

}  // namespace

void MemoryGuard::admit(const tile::Work& work) {
  for (const tile::View& view : work.operands) allow_views(view);
}

void MemoryGuard::admit(const tile::GemmWork& work) {
  admit(work.result);
  allow_views(work.a, work.b, work.bias_or_c);
  allow(work.bias_gradient, work.sums_b ? work.result.shape.columns() : work.result.shape.rows());
}

void MemoryGuard::admit(const tile::AttentionWork& work) {
  allow_views(work.query, work.key, work.value, work.mask, work.out, work.statistics);
}

void MemoryGuard::admit(const tile::AttentionBackwardWork& work) {
  admit(static_cast<const tile::AttentionWork&>(work));
  allow_views(work.dout, work.dquery, work.dkey, work.dvalue, work.dmask);
}

void MemoryGuard::admit(const tile::GridWork& work) {
  for (const tile::GridOperand& array : work.arrays) allow_views(array.view);
}

void MemoryGuard::admit(const tile::MapListWork& work) {
  for (Index entry = 0; entry < work.count; ++entry) {
    const auto& [data, elements] = work.entries[entry];
    for (int i = 0; i < tile::FlatOperands::most; ++i)
      allow(static_cast<const char*>(data[i]), elements * (work.formats[i] == tile::Format::float32 ? 4 : 2));
  }
}

void MemoryGuard::admit(const tile::IndexWork& work) {
  allow_views(work.indices);
  allow(work.flat, work.shape.elements());
}

void MemoryGuard::admit(const tile::LinkWork& work) {
  allow(work.indices, work.tokens);
  allow(work.first, work.words);
  allow(work.next, work.tokens);
}

void* MemoryGuard::take(std::size_t bytes) {
  void* memory = std::memset(workspace_->lend(/*workers=*/0, bytes), poison, bytes);
  device().memory.push_back({memory, bytes});
  return memory;
}

void MemoryGuard::give_back() noexcept {
  device().memory.pop_back();
  workspace_->give_back();
}

}  // namespace imbrex::sim::cuda
