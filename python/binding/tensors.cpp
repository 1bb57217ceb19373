#include "tensors.h"

#include <dlpack/dlpack.h>

#include <string>

namespace nb = nanobind;

namespace imbrex::binding {
namespace {

const DLPackExchangeAPI* exchange = nullptr;
PyTypeObject *tensor_type = nullptr, *parameter_type = nullptr;

bool is_on(const DLDevice& place, const Device* device) {
  if (device == nullptr || device->index < 0) return place.device_type == kDLCPU || place.device_type == kDLCUDAHost;
  return place.device_type == kDLCUDA && place.device_id == device->index;
}

}  // namespace

void use_tensor_types(nb::handle tensor, nb::handle parameter) {
  const auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(nb::object(tensor.attr("__dlpack_c_exchange_api__")).ptr(), "dlpack_exchange_api"));
  if (header == nullptr) throw nb::python_error();
  while (header != nullptr && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  exchange = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (exchange == nullptr || exchange->dltensor_from_py_object_no_sync == nullptr)
    throw std::runtime_error("imbrex needs version 1 of DLPack's exchange interface");
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.inc_ref().ptr());
  parameter_type = reinterpret_cast<PyTypeObject*>(parameter.inc_ref().ptr());
}

bool is_tensor(nb::handle object) {
  return tensor_type != nullptr && PyObject_TypeCheck(object.ptr(), tensor_type) != 0;
}

std::optional<Tensor> describe(nb::handle object, const Device* device) noexcept {
  if (!is_tensor(object)) return {};
  DLTensor tensor;
  if (exchange->dltensor_from_py_object_no_sync(object.ptr(), &tensor) != 0) {
    PyErr_Clear();
    return {};
  }
  if (!is_on(tensor.device, device) || tensor.ndim > max_rank) return {};
  const Tensor view{tensor.data == nullptr ? nullptr : static_cast<char*>(tensor.data) + tensor.byte_offset,
                    {static_cast<DType::Kind>(tensor.dtype.code), tensor.dtype.bits},
                    {tensor.shape, tensor.shape + tensor.ndim},
                    {tensor.strides, tensor.strides + tensor.ndim}};
  if (view.data == nullptr && view.elements() > 0) return {};  // A tensor's storage can be freed under it.
  return view;
}

Tensor tensor_of(nb::handle object, const Device* device, std::string_view caller, std::string_view argument) {
  if (const std::optional<Tensor> view = describe(object, device)) return *view;
  throw ArgumentError(std::string(caller) + ": " + std::string(argument) +
                      " must be a dense tensor with memory on the call's device, and at most " +
                      std::to_string(max_rank) + " dimensions");
}

bool are_plain(const nb::tuple& values) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  for (const nb::handle value : values) {
    if (!is_tensor(value)) continue;
    if (Py_TYPE(value.ptr()) != tensor_type && Py_TYPE(value.ptr()) != parameter_type) return false;
    const std::optional<Tensor> view = describe(value, nullptr);
    if (!view || view->rank() == max_rank) return false;
    if (!nb::steal(PyObject_CallMethodObjArgs(value.ptr(), is_neg, nullptr)).is(nb::handle(Py_False))) {
      PyErr_Clear();
      return false;
    }
  }
  return true;
}

bool are_plain_unless(const nb::tuple& objections, const nb::tuple& values) {
  for (const nb::handle objection : objections) {
    if (nb::bool_(objection())) return false;
  }
  return are_plain(values);
}

}  // namespace imbrex::binding
