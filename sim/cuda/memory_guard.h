// For one call of a schedule, the device has no memory but the operands and what it takes from the workspace.
#pragma once

#include "imbrex/tile/work.h"
#include "sim/cuda/device.h"

namespace imbrex::sim::cuda {

class MemoryGuard final : private Workspace {
 public:
  template <class Work>
  MemoryGuard(const Context& context, const Work& work) : context_(context), workspace_(context.workspace) {
    context_.workspace = this;
    device().memory.clear();
    admit(work);
  }

  const Context& context() const { return context_; }

 private:
  static void admit(const tile::Work& work);
  static void admit(const tile::GemmWork& work);
  static void admit(const tile::AttentionWork& work);
  static void admit(const tile::AttentionBackwardWork& work);
  static void admit(const tile::GridWork& work);
  static void admit(const tile::MapListWork& work);
  static void admit(const tile::IndexWork& work);
  static void admit(const tile::LinkWork& work);

  void* take(std::size_t bytes) override;
  void give_back() noexcept override;

  Context context_;
  Workspace* workspace_;
};

}  // namespace imbrex::sim::cuda
