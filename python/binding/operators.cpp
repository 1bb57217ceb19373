// Calls an operator of the table with Python's arguments, on PyTorch's threads and without the GIL.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "imbrex/table.h"
#include "module.h"
#include "tensors.h"
#include "thread_model.h"
#include "weight_periods.h"

namespace nb = nanobind;

namespace imbrex::binding {
namespace {

using ops::Value;

Value value_of(nb::handle object, const Device* device, const ops::Operator& called, const ops::Parameter& parameter) {
  if (object.is_none()) return {};
  if (is_tensor(object)) {
    const Tensor tensor = tensor_of(object, parameter.is_on_host ? nullptr : device, called.name, parameter.name);
    note_version(object, tensor);
    return tensor;
  }
  if (nb::isinstance<nb::bool_>(object)) return object.ptr() == Py_True;
  if (nb::isinstance<nb::str>(object)) return std::string(nb::cast<std::string_view>(object));
  if (nb::isinstance<nb::tuple>(object) || nb::isinstance<nb::list>(object)) {
    std::vector<Value> items;
    items.reserve(nb::len(object));
    for (const nb::handle item : object) items.push_back(value_of(item, device, called, parameter));
    return items;
  }
  if (Index integer = 0; PyIndex_Check(object.ptr()) != 0 && nb::try_cast(object, integer)) return integer;
  if (double number = 0; nb::try_cast(object, number)) return number;
  if (nb::isinstance<BoundKernel>(object)) return nb::cast<const BoundKernel&>(object);
  throw ArgumentError(std::string(called.name) + ": " + std::string(parameter.name) + " cannot be a " +
                      nb::inst_name(object).c_str());
}

nb::object to_python(const Value& result) {
  if (const auto* flag = std::get_if<bool>(&result)) return nb::bool_(*flag);
  if (const auto* integer = std::get_if<Index>(&result)) return nb::int_(*integer);
  return nb::none();
}

nb::object call(std::string_view name, const nb::dict& arguments, const Device* device, std::string_view precision,
                PrecisionCounts* counts) {
  const ops::Operator& called = ops::operator_named(name);
  std::vector<Value> values(called.parameters.size());
  for (const auto [key, object] : arguments) {
    const std::size_t place = called.place_of(nb::cast<std::string_view>(key));
    values[place] = value_of(object, device, called, called.parameters[place]);
  }
  const CallContext context(device, precision);
  Value result;
  {
    const nb::gil_scoped_release unlocked;
    const TimedOperator timed;
    result = called.call(context.get(), values);
  }
  if (counts != nullptr) {
    counts->narrow += context.counts.narrow;
    counts->guarded += context.counts.guarded;
    counts->int8 += context.counts.int8;
  }
  return to_python(result);
}

std::vector<std::string_view> written_parameters(std::string_view name) {
  std::vector<std::string_view> names;
  for (const ops::Parameter& parameter : ops::operator_named(name).parameters) {
    if (parameter.is_written) names.push_back(parameter.name);
  }
  return names;
}

}  // namespace

void define_operators(nb::module_& module) {
  nb::class_<PrecisionCounts>(module, "PrecisionCounts")
      .def(nb::init<>())
      .def_ro("narrow", &PrecisionCounts::narrow)
      .def_ro("guarded", &PrecisionCounts::guarded)
      .def_ro("int8", &PrecisionCounts::int8);
  module.def("call", call, nb::arg("operator"), nb::arg("arguments"), nb::arg("device").none(), nb::arg("precision"),
             nb::arg("counts").none());
  module.def("written_parameters", written_parameters, nb::arg("operator"));
}

}  // namespace imbrex::binding
