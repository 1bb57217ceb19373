#include "weight_periods.h"

#include <unordered_map>

#include "context.h"
#include "module.h"

namespace nb = nanobind;

namespace imbrex::binding {
namespace {

struct Versions {
  bool is_in_period = false;
  Index latest_period = 0;
  std::unordered_map<const void*, Index> by_address;
};

thread_local Versions versions;
PyObject* version_of = nullptr;

Index set_weight_period(Index number) {
  versions.is_in_period = number != 0;
  if (number != 0 && std::exchange(versions.latest_period, number) != number) versions.by_address.clear();
  return ResidentWeights::set_period(number);
}

}  // namespace

void note_version(nb::handle object, const Tensor& tensor) {
  constexpr Index smallest_weight = 1 << 10;
  if (!versions.is_in_period || tensor.rank() < 2 || tensor.sizes[-1] * tensor.sizes[-2] < smallest_weight) return;
  static PyObject* const is_inference = PyUnicode_InternFromString("is_inference");  // Such a tensor has no version.
  if (version_of == nullptr || nb::bool_(object.attr(nb::handle(is_inference))())) return;
  const auto version = nb::cast<Index>(nb::handle(version_of)(object));
  if (const auto [known, is_new] = versions.by_address.emplace(tensor.data, version); known->second != version) {
    known->second = version;
    resident_weights().distrust(tensor.data);
  }
}

void define_weight_periods(nb::module_& module) {
  module.def("set_weight_period", set_weight_period, nb::arg("number"));
  module.def("use_versions", [](nb::handle getter) { version_of = getter.inc_ref().ptr(); }, nb::arg("version_of"));
}

}  // namespace imbrex::binding
