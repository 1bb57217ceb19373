// The choice of target, and a ready-made workspace.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "imbrex/tensor.h"
#include "imbrex/tile/context.h"

namespace imbrex {

// The targets that are installed and that this processor can run, fastest first.
IMBREX_API std::vector<std::string> available_targets();

// The one that IMBREX_TARGET names, or else the fastest. It is chosen once, at first use. Throws
// std::runtime_error, with a list of the available targets, if the variable names another.
IMBREX_API std::string target_name();

// What a target says of itself.
struct TargetTraits {
  bool has_device_memory = false;      // The host must then not read a tensor, which would wait for the device.
  bool takes_16_bit_floats = true;     // Those are bfloat16 and float16.
  bool converts_all_operands = false;  // Its schedules take 16-bit floats in every role, so none is widened first.
  bool is_modelled = false;            // Its times come from a cycle model.
  Index largest_head = 0;              // Attention's heads may be so wide. Zero allows any width.
  bool has_cpu_kernels = false;  // Quantised weights and the delta rule need these, not being in the tile language.
};

// Returns the traits of the context's GPU, or else of the target that `target_name` names.
IMBREX_API TargetTraits target_traits(const Context& context);

// Whether the CUDA target is installed. It is loaded only by a context that names a GPU.
IMBREX_API bool has_cuda();

// Returns ten times the compute capability of the code that the GPU or its simulator runs, or zero for a CPU.
IMBREX_API int gpu_architecture(const Context& context);

// Says whether a context may ask for FP8.
IMBREX_API bool gpu_has_fp8(const Context& context);

// Keeps the arithmetic units of the context's threads busy for a moment, and returns how many operations that was.
// Precision::high uses the int16 unit, and int8 its own. It returns zero if there is no such unit that pays, or if the
// target is not a CPU.
IMBREX_API double run_at_peak(const Context& context);

// Keeps modest blocks between calls, because fresh memory costs a page fault per page. For one thread.
class IMBREX_API HostWorkspace final : public Workspace {
 public:
  HostWorkspace() = default;
  HostWorkspace(const HostWorkspace&) = delete;
  HostWorkspace& operator=(const HostWorkspace&) = delete;
  ~HostWorkspace() override { release(); }

  void* take(std::size_t bytes) override;
  void give_back() noexcept override;
  void* take_for_workers(int workers, std::size_t bytes_each) override;
  void release() noexcept;  // Frees the blocks that are not in use.

 private:
  struct Block {
    void* memory = nullptr;
    std::size_t bytes = 0;
  };

  std::vector<Block> blocks_;
  std::size_t taken_ = 0;
  Block scratch_;                               // The workers' scratch does not count towards the limit.
  std::optional<std::size_t> scratch_lent_at_;  // While `scratch_` is lent, this is what `taken_` was before.
};

// Asks for large pages behind this range alone, where the system has them.
IMBREX_API void advise_huge_pages(void* memory, std::size_t bytes);

// Asks the system to take this range out of memory until it is next read. Its contents stay as they are.
IMBREX_API void page_out(void* memory, std::size_t bytes);

}  // namespace imbrex
