// Users' compiled kernels.
#pragma once

#include <string>

#include "imbrex/runtime.h"
#include "jit/module.h"
#include "runtime/shared_library.h"
#include "runtime/triton.h"

namespace imbrex::binding {

class TritonModule {
 public:
  TritonModule(const std::string& path, const std::string& name)
      : entry_(load_function<triton::Entry>(path, "imbrex_triton", "the kernel " + name)) {}

  void run(const Context& context, const triton::Launch& launch) const {
    if (launch.grid[0] < 0 || launch.grid[1] < 0 || launch.grid[2] < 0)
      throw ArgumentError("a grid cannot be negative");
    if (launch.is_cooperative && launch.programs() > most_cooperative) {
      throw ArgumentError("a cooperative launch may have " + std::to_string(most_cooperative) +
                          " programs, but this has " + std::to_string(launch.programs()));
    }
    if (launch.programs() > 0) triton::run_module(entry_, context, launch);
  }

 private:
  static constexpr Index most_cooperative = 1024;  // Each takes a thread of the system.

  triton::Entry* entry_;
};

// One that `imbrex.jit` has compiled.
class KernelModule {
 public:
  // `members` is how many the module was compiled to set.
  KernelModule(const std::string& path, std::string name, std::size_t members)
      : name_(std::move(name)),
        members_(members),
        entry_(load_function<jit::Entry>(path, "imbrex_kernel", "the kernel " + name_)) {
    const jit::Request first = ask(std::vector<double>(members));
    kernel_ = first.bound.kernel;
    known_ = first.known;
  }

  const CompiledKernel& kernel() const { return *kernel_; }
  std::uint64_t known() const { return known_; }

  BoundKernel bind(const std::vector<double>& values) const {
    if (values.size() != members_) throw ArgumentError(name_ + ": it was compiled for other keywords");
    BoundKernel bound = ask(values).bound;
    bound.name = name_.c_str();
    return bound;
  }

 private:
  jit::Request ask(const std::vector<double>& values) const {
    static const bool is_cpu = target_traits({}).has_cpu_kernels;
    jit::Request request{values.data(), is_cpu ? &cpu_drivers() : nullptr};
    Failure failure;
    entry_(request, failure);
    failure.raise();
    return request;
  }

  std::string name_;
  std::size_t members_;
  jit::Entry* entry_;
  const CompiledKernel* kernel_;
  std::uint64_t known_ = 0;
};

}  // namespace imbrex::binding
