// For one call of a schedule, the device has no memory but the operands and what it takes from the workspace.
#pragma once

#include "imbrex/tile/work.h"
#include "sim/cuda/device.h"

namespace imbrex::sim::cuda {

class LentMemory final : private Workspace {
 public:
  template <class Work>
  LentMemory(const Context& context, const Work& work) : context_(context), lender_(context.workspace) {
    context_.workspace = this;
    device().memory.clear();
    lend(work);
  }

  const Context& context() const { return context_; }

 private:
  static void lend(const tile::Work& work);
  static void lend(const tile::GemmWork& work);
  static void lend(const tile::AttentionWork& work);
  static void lend(const tile::AttentionBackwardWork& work);
  static void lend(const tile::GridWork& work);
  static void lend(const tile::MapListWork& work);
  static void lend(const tile::IndexWork& work);
  static void lend(const tile::LinkWork& work);

  void* take(std::size_t bytes) override;
  void give_back() noexcept override;

  Context context_;
  Workspace* lender_;
};

}  // namespace imbrex::sim::cuda
