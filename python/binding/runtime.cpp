// Binds what Python asks of the run time: the target, devices, memory and the cost models.
#include "imbrex/runtime.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "imbrex/tile/cpu/isa/processor.h"
#include "module.h"
#include "runtime/model.h"
#include "tensors.h"
#include "thread_model.h"

namespace nb = nanobind;

namespace imbrex::binding {
namespace {

void connect(nb::handle tensor, nb::handle parameter, std::uintptr_t parallel_for, std::uintptr_t get_num_threads) {
  use_tensor_types(tensor, parameter);
  use_torch_threads(parallel_for, get_num_threads);
}

// Calls `function` between the two callables of each pair. If those are not written in Python, no signal handler can
// run among them, so Ctrl-C never leaves a first without its second.
nb::object call_between(const nb::list& pairs, nb::handle function, const nb::tuple& args, const nb::dict& kwargs) {
  std::size_t entered = 0;
  const auto leave = [&] {
    while (entered > 0) pairs[--entered][1]();
  };
  try {
    for (; entered < pairs.size(); ++entered) pairs[entered][0]();
    nb::object result = nb::steal(PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()));
    if (!result.is_valid()) throw nb::python_error();
    leave();
    return result;
  } catch (...) {
    leave();
    throw;
  }
}

// Binds a question about a device, or about the host if that is None.
template <class Answer>
void define_query(nb::module_& module, const char* name, Answer (*query)(const Context&)) {
  module.def(
      name, [query](const Device* device) { return query(CallContext(device).get()); }, nb::arg("device").none());
}

}  // namespace

void define_runtime(nb::module_& module) {
  module.def("connect", connect);
  module.def("add_parameter_type", add_parameter_type);
  module.def("target", target_name);
  module.def("available_targets", available_targets);
  module.def("has_cuda", has_cuda);
  module.def("is_amx_refused", [] { return tile::cpu::isa::processor().amx_bf16 && !tile::cpu::isa::may_use_tiles(); });
  nb::class_<TargetTraits>(module, "TargetTraits")
      .def_ro("has_device_memory", &TargetTraits::has_device_memory)
      .def_ro("takes_16_bit_floats", &TargetTraits::takes_16_bit_floats)
      .def_ro("is_modelled", &TargetTraits::is_modelled)
      .def_ro("largest_head", &TargetTraits::largest_head)
      .def_ro("has_cpu_kernels", &TargetTraits::has_cpu_kernels);
  nb::class_<Device>(module, "Device")
      .def(nb::init<int, std::uintptr_t, nb::object, bool>(), nb::arg("index"), nb::arg("stream"), nb::arg("empty"),
           nb::arg("is_deterministic"));
  define_query(module, "target_traits", target_traits);
  define_query(module, "gpu_architecture", gpu_architecture);
  define_query(module, "gpu_has_fp8", gpu_has_fp8);
  module.def("are_plain", are_plain);
  module.def("are_plain_unless", are_plain_unless);
  module.def("is_forced", is_forced);
  module.def("call_between", call_between);
  module.def("modelled_seconds", modelled_seconds);
  module.def("assumed_costs", assumed_costs);
  module.def("set_model", [](int groups, bool double_buffers, std::vector<std::string> doubled) {
    set_model({groups, double_buffers, std::move(doubled)});
  });
  module.def("model_threads", [](int threads) { thread_model = {threads}; });
  module.def("modelled_times", [] { return nb::make_tuple(thread_model.work, thread_model.hidden); });
  module.def(
      "run_at_peak", [](std::string_view precision) { return run_at_peak(CallContext(nullptr, precision).get()); },
      nb::arg("precision"));
  module.def("release_workspace", release_host_workspace);
  nb::class_<ResidentWeights::Statistics>(module, "ResidentStatistics")
      .def_ro("bytes", &ResidentWeights::Statistics::bytes)
      .def_ro("uses", &ResidentWeights::Statistics::uses)
      .def_ro("published", &ResidentWeights::Statistics::published)
      .def_ro("found", &ResidentWeights::Statistics::found);
  module.def("resident_statistics", [] { return resident_weights().statistics(); });
  module.def("set_resident_share", [](double share) { resident_weights().set_share(share); });
  module.def("drop_resident_weights", [] { resident_weights().clear(); });
  module.def("free_memory_bytes", free_memory_bytes);
  module.def("page_out", [](std::uintptr_t address, std::size_t bytes) {
    page_out(reinterpret_cast<void*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
  });
  module.def("advise_huge_pages", [](std::uintptr_t address, std::size_t bytes) {
    advise_huge_pages(reinterpret_cast<void*>(address), bytes);  // NOLINT(performance-no-int-to-ptr)
  });
}

}  // namespace imbrex::binding
