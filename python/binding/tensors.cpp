#include "tensors.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <memory>
#include <string>
#include <vector>

namespace nb = nanobind;

namespace imbrex::binding {
namespace {

const DLPackExchangeAPI* exchange = nullptr;
PyTypeObject* tensor_type = nullptr;
std::vector<PyTypeObject*> parameter_types;

bool is_on(const DLDevice& place, const Device* device) {
  if (device == nullptr || device->index < 0) return place.device_type == kDLCPU || place.device_type == kDLCUDAHost;
  return place.device_type == kDLCUDA && place.device_id == device->index;
}

// Holds what a tensor that is lent to PyTorch needs, until PyTorch frees it.
struct Loan {
  DLManagedTensorVersioned managed;
  std::vector<std::int64_t> sizes, strides;
  PyObject* owner;

  static void end(DLManagedTensorVersioned* managed) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(managed->manager_ctx));
    if (!nb::is_alive()) return;
    const nb::gil_scoped_acquire gil;
    Py_DECREF(loan->owner);
  }
};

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
  add_parameter_type(parameter);
}

void add_parameter_type(nb::handle type) {
  parameter_types.push_back(reinterpret_cast<PyTypeObject*>(type.inc_ref().ptr()));
}

bool is_tensor(nb::handle object) {
  return tensor_type != nullptr && PyObject_TypeCheck(object.ptr(), tensor_type) != 0;
}

bool has_plain_type(nb::handle object) {
  const PyTypeObject* type = Py_TYPE(object.ptr());
  return type == tensor_type ||
         std::find(parameter_types.begin(), parameter_types.end(), type) != parameter_types.end();
}

bool is_readable(nb::handle tensor, const Tensor& view) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  static PyObject* const is_conj = PyUnicode_InternFromString("is_conj");
  const auto denies = [&](PyObject* method) {
    const nb::object answer = nb::steal(PyObject_CallMethodObjArgs(tensor.ptr(), method, nullptr));
    if (!answer.is_valid()) PyErr_Clear();
    return answer.is(nb::handle(Py_False));
  };
  if (!denies(is_neg) || (view.dtype.kind == DType::Kind::complex && !denies(is_conj))) return false;
  // A view into a freed storage has its offset for an address. No offset reaches a terabyte, and most addresses do.
  const auto address = reinterpret_cast<std::uintptr_t>(view.data);
  if (address >= std::uint64_t{1} << 40 || view.elements() == 0) return true;
  return address != nb::cast<std::uintptr_t>(tensor.attr("storage_offset")()) * (view.dtype.bits / 8);
}

std::optional<Tensor> describe(nb::handle object, const Device* device) {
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

nb::object lend(const Tensor& tensor, nb::handle owner, const Device* device) {
  auto* loan = new Loan{{},
                        {tensor.sizes.begin(), tensor.sizes.end()},
                        {tensor.strides.begin(), tensor.strides.end()},
                        owner.inc_ref().ptr()};
  const bool is_on_host = device == nullptr || device->index < 0;
  const DLDevice place = is_on_host ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, device->index};
  const DLDataType dtype{static_cast<std::uint8_t>(tensor.dtype.kind), tensor.dtype.bits, 1};
  const DLTensor described{tensor.data, place, tensor.rank(), dtype, loan->sizes.data(), loan->strides.data(), 0};
  loan->managed = {{DLPACK_MAJOR_VERSION, DLPACK_MINOR_VERSION}, loan, Loan::end, 0, described};
  void* object = nullptr;
  // PyTorch owns the loan from here on, even if it fails.
  if (exchange->managed_tensor_to_py_object_no_sync(&loan->managed, &object) != 0) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

bool are_plain(const nb::tuple& values) {
  for (const nb::handle value : values) {  // NOLINT(readability-use-anyofallof): a tuple has no standard iterator.
    if (!is_tensor(value)) continue;
    if (!has_plain_type(value)) return false;
    const std::optional<Tensor> view = describe(value, nullptr);
    if (!view || view->rank() == max_rank || !is_readable(value, *view)) return false;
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
