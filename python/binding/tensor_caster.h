// Lets bound functions take tensors, through DLPack's C exchange interface. It lends a description of
// a tensor for the length of a call, with no capsule to make and no call into Python.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include "imbrex/tensor.h"

namespace imbrex::binding {

// The layout of DLPackExchangeAPI, major version 1.
struct Exchange {
  std::uint32_t major, minor;
  const Exchange* older;
  void* unused[3];
  int (*describe)(void* object, nanobind::dlpack::dltensor* out);
};

inline const Exchange* exchange = nullptr;
inline PyTypeObject* tensor_type = nullptr;

inline void use_tensor_type(nanobind::handle type) {
  const auto* table = static_cast<const Exchange*>(
      PyCapsule_GetPointer(nanobind::object(type.attr("__dlpack_c_exchange_api__")).ptr(), "dlpack_exchange_api"));
  if (table == nullptr) throw nanobind::python_error();
  while (table != nullptr && table->major != 1) table = table->older;
  if (table == nullptr || table->describe == nullptr)
    throw std::runtime_error("imbrex needs version 1 of DLPack's exchange interface");
  exchange = table;
  tensor_type = reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr());
}

// The CUDA device that this thread's next call is for. A tensor that lies anywhere else is refused.
inline thread_local int gpu = -1;

// One that the binding itself reads.
struct HostTensor : Tensor {};

inline bool describe(nanobind::handle object, int on_gpu, Tensor& view) noexcept {
  if (exchange == nullptr || PyObject_TypeCheck(object.ptr(), tensor_type) == 0) return false;
  nanobind::dlpack::dltensor tensor;
  if (exchange->describe(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return false;
  }
  const int type = tensor.device.device_type;
  const bool is_there = on_gpu < 0 ? type == nanobind::device::cpu::value || type == nanobind::device::cuda_host::value
                                   : type == nanobind::device::cuda::value && tensor.device.device_id == on_gpu;
  if (!is_there || tensor.ndim > max_rank) return false;
  view = {tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset,
          {static_cast<DType::Kind>(tensor.dtype.code), tensor.dtype.bits},
          {tensor.shape, tensor.shape + tensor.ndim},
          {tensor.strides, tensor.strides + tensor.ndim}};
  return view.data != nullptr || view.elements() == 0;  // a tensor's storage can be freed under it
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
