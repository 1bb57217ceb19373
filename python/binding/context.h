// Makes the Context of one call from Python: PyTorch's threads, and the device and precision that Python passes.
#pragma once

#include <nanobind/nanobind.h>

#include <string_view>

#include "imbrex/resident_weights.h"
#include "imbrex/tile/context.h"
#include "torch_workspace.h"

namespace imbrex::binding {

// Describes a GPU, as `native.Device`. A null pointer, or None in Python, stands for the host.
struct Device {
  int index;  // A simulated GPU has -1, and takes tensors in the host's memory.
  std::uintptr_t stream;
  nanobind::object empty;  // Returns a tensor of so many bytes on the device.
  bool is_deterministic;
};

// Owns what a Context points to. It must be made and destroyed with the GIL, and may be used without it.
class CallContext {
 public:
  // `precision` is "highest", "high", "int8", or the format of FP8's gradients, "e4m3" or "e5m2".
  explicit CallContext(const Device* device, std::string_view precision = "highest");
  CallContext(const CallContext&) = delete;
  CallContext& operator=(const CallContext&) = delete;

  const Context& get() const { return context_; }

  mutable PrecisionCounts counts;  // The operators that get this context add to it.

 private:
  TorchWorkspace device_workspace_;
  Context context_;
};

// Takes one of CallContext's names of a precision. The context must have the default one.
void set_precision(Context& context, std::string_view name);

// Takes the addresses of two functions of PyTorch's stable C interface, so that nothing links against PyTorch.
void use_torch_threads(std::uintptr_t parallel_for, std::uintptr_t get_num_threads);

// Returns the packed weights of the whole process.
ResidentWeights& resident_weights();

// Frees the temporary memory that this thread keeps between calls.
void release_host_workspace();

// Says whether IMBREX_FORCE is 1.
bool is_forced();

}  // namespace imbrex::binding
