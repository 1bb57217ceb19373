// Lets bound functions take tensors, through DLPack's C exchange interface. It lends a description of
// a tensor for the length of a call, with no capsule to make and no call into Python.
#pragma once

#include <dlpack/dlpack.h>
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include "imbrex/tensor.h"

namespace imbrex::binding {

inline const DLPackExchangeAPI* exchange = nullptr;
inline PyTypeObject *tensor_type = nullptr, *parameter_type = nullptr;

inline void use_tensor_types(nanobind::handle tensor, nanobind::handle parameter) {
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(nanobind::object(tensor.attr("__dlpack_c_exchange_api__")).ptr(), "dlpack_exchange_api"));
  if (header == nullptr) throw nanobind::python_error();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (exchange == nullptr || exchange->dltensor_from_py_object_no_sync == nullptr)
    throw std::runtime_error("imbrex needs version 1 of DLPack's exchange interface");
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.inc_ref().ptr());
  parameter_type = reinterpret_cast<PyTypeObject*>(parameter.inc_ref().ptr());
}

// The CUDA device that this thread's next call is for. A tensor that lies anywhere else is refused.
inline thread_local int gpu = -1;

// One that the binding itself reads.
struct HostTensor : Tensor {};

inline bool describe(nanobind::handle object, int on_gpu, Tensor& view) noexcept {
  if (exchange == nullptr || PyObject_TypeCheck(object.ptr(), tensor_type) == 0) return false;
  DLTensor tensor;
  if (exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  const DLDeviceType type = tensor.device.device_type;
  const bool is_there =
      on_gpu < 0 ? type == kDLCPU || type == kDLCUDAHost : type == kDLCUDA && tensor.device.device_id == on_gpu;
  if (!is_there || tensor.ndim > max_rank) return false;
  view = {tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset,
          {static_cast<DType::Kind>(tensor.dtype.code), tensor.dtype.bits},
          {tensor.shape, tensor.shape + tensor.ndim},
          {tensor.strides, tensor.strides + tensor.ndim}};
  return view.data != nullptr || view.elements() == 0;  // a tensor's storage can be freed under it
}

// Whether each tensor among `values` is an ordinary one in host memory, which a kernel can read as it lies. One axis
// is left for an operator to split.
inline bool are_plain(const nanobind::tuple& values) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  for (const nanobind::handle value : values) {
    if (PyObject_TypeCheck(value.ptr(), tensor_type) == 0) continue;
    Tensor view;
    if (Py_TYPE(value.ptr()) != tensor_type && Py_TYPE(value.ptr()) != parameter_type) return false;
    if (!describe(value, -1, view) || view.rank() == max_rank) return false;
    if (!nanobind::steal(PyObject_CallMethodObjArgs(value.ptr(), is_neg, nullptr)).is(nanobind::handle(Py_False))) {
      PyErr_Clear();
      return false;
    }
  }
  return true;
}

// The same, unless one of the `objections` returns true. From Python, so many calls would outlast a small kernel.
inline bool are_plain_unless(const nanobind::tuple& objections, const nanobind::tuple& values) {
  for (const nanobind::handle objection : objections) {
    if (nanobind::bool_(objection())) return false;
  }
  return are_plain(values);
}

}  // namespace imbrex::binding

template <>
struct nanobind::detail::type_caster<imbrex::Tensor> {
  NB_TYPE_CASTER(imbrex::Tensor, const_name("torch.Tensor"))

  template <class Flags>
  bool from_python(handle object, Flags /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return imbrex::binding::describe(object, imbrex::binding::gpu, value);
  }
};

template <>
struct nanobind::detail::type_caster<imbrex::binding::HostTensor> {
  NB_TYPE_CASTER(imbrex::binding::HostTensor, const_name("torch.Tensor"))

  template <class Flags>
  bool from_python(handle object, Flags /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    return imbrex::binding::describe(object, -1, value);
  }
};

template <>
struct nanobind::detail::type_caster<imbrex::Dims> {
  NB_TYPE_CASTER(imbrex::Dims, const_name("list[int]"))

  template <class Flags>
  bool from_python(handle object, Flags flags, cleanup_list* cleanup) noexcept {
    make_caster<std::vector<imbrex::Index>> list;
    if (!list.from_python(object, flags, cleanup) || list.value.size() > imbrex::max_rank) return false;
    value = {list.value.data(), list.value.data() + list.value.size()};
    return true;
  }
};
