// A user's kernel that `imbrex.jit` has compiled. It stays loaded, since threads may be running its code.
#pragma once

#include <dlfcn.h>

#include <string>

#include "jit/module.h"

namespace imbrex::binding {

class KernelModule {
 public:
  // `members` is how many the module was compiled to set.
  KernelModule(const std::string& path, std::string name, std::size_t members)
      : name_(std::move(name)), members_(members) {
    void* module = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
    entry_ = reinterpret_cast<jit::Entry*>(module != nullptr ? dlsym(module, "imbrex_kernel") : nullptr);
    // NOLINTNEXTLINE(concurrency-mt-unsafe): the message is per thread
    if (entry_ == nullptr) throw std::runtime_error("imbrex cannot load the kernel " + name_ + ": " + dlerror());
    BoundKernel bound;
    entry_(bound, std::vector<double>(members).data(), known_);
    kernel_ = bound.kernel;
  }

  const CompiledKernel& kernel() const { return *kernel_; }
  std::uint64_t known() const { return known_; }

  BoundKernel bind(const std::vector<double>& values) const {
    if (values.size() != members_) throw ArgumentError(name_ + ": it was compiled for other keywords");
    BoundKernel bound;
    std::uint64_t known = 0;
    entry_(bound, values.data(), known);
    bound.name = name_.c_str();
    return bound;
  }

 private:
  std::string name_;
  std::size_t members_;
  jit::Entry* entry_;
  const CompiledKernel* kernel_;
  std::uint64_t known_ = 0;
};

}  // namespace imbrex::binding
