// Describes PyTorch's tensors through DLPack's C exchange interface, with no capsule to make and no call into Python.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>
#include <string_view>

#include "context.h"
#include "imbrex/tensor.h"

namespace imbrex::binding {

// Takes the classes torch.Tensor and torch.nn.Parameter. Until then, nothing counts as a tensor.
void use_tensor_types(nanobind::handle tensor, nanobind::handle parameter);

bool is_tensor(nanobind::handle object);

// Lets a library's subclass of torch.nn.Parameter count as plain. Its memory must hold its elements in the usual way.
void add_parameter_type(nanobind::handle type);

// Says whether the object is a torch.Tensor or a torch.nn.Parameter, and not of any other subclass.
bool has_plain_type(nanobind::handle object);

// Says whether `view`, which describes the tensor, holds its numbers. It does not if PyTorch negates or conjugates
// them as it reads them, or if the storage has been freed.
bool is_readable(nanobind::handle tensor, const Tensor& view);

// Returns a view that is good while the object lives unchanged. Returns nothing if the object is no tensor, is not on
// this device, has too many dimensions, or has lost its storage.
std::optional<Tensor> describe(nanobind::handle object, const Device* device);

// Does the same, but throws an ArgumentError that names the caller and the argument in place of returning nothing.
Tensor tensor_of(nanobind::handle object, const Device* device, std::string_view caller, std::string_view argument);

// Returns a torch.Tensor over the view's memory, which keeps `owner` alive for as long as it needs that memory.
nanobind::object lend(const Tensor& tensor, nanobind::handle owner, const Device* device);

// Says whether each tensor among `values` is an ordinary one in host memory, which a kernel can read as it is. One axis
// is left for an operator to split.
bool are_plain(const nanobind::tuple& values);

// Does the same, unless one of the `objections` returns true. From Python, so many calls would outlast a small kernel.
bool are_plain_unless(const nanobind::tuple& objections, const nanobind::tuple& values);

}  // namespace imbrex::binding
