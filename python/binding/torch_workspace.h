// Workspace from PyTorch's allocator, which knows about streams and CUDA graphs.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "imbrex/tile/context.h"

namespace imbrex::binding {

class TorchWorkspace final : public Workspace {
 public:
  nanobind::handle empty;  // gives a tensor of so many bytes; Python keeps it alive

  void* take(std::size_t bytes) override {
    const nanobind::gil_scoped_acquire gil;
    nanobind::object tensor = nanobind::steal(PyObject_CallFunction(empty.ptr(), "n", static_cast<Py_ssize_t>(bytes)));
    if (!tensor.is_valid()) throw std::bad_alloc();  // Python's own error stays set, and module.cpp lets that through.
    const auto address = nanobind::cast<std::uintptr_t>(tensor.attr("data_ptr")());
    tensors_.push_back(std::move(tensor));
    return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
  }

  void give_back() noexcept override {
    const nanobind::gil_scoped_acquire gil;
    tensors_.pop_back();
  }

 private:
  std::vector<nanobind::object> tensors_;
};

}  // namespace imbrex::binding
