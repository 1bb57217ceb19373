// Binds users' compiled kernels, in the tile language and in Triton.
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "imbrex/tile/errors.h"
#include "kernel_module.h"
#include "module.h"
#include "tensors.h"

namespace nb = nanobind;

namespace imbrex::binding {
namespace {

template <class T>
std::vector<T> vector_of(Items<T> items) {
  return std::vector<T>(items.begin(), items.end());
}

// Python answers a TypeError by looking at the arguments, and then says which is wrong.
Tensor operand_of(nb::handle object, const Device* device) {
  if (const std::optional<Tensor> view = describe(object, device)) return *view;
  throw nb::type_error("a kernel's operands must be dense tensors with memory on one device");
}

void launch_kernel(const KernelModule& self, const std::vector<nb::handle>& tensors, const std::vector<double>& values,
                   nb::handle seed, const Device* device, std::string_view precision) {
  const BoundKernel bound = self.bind(values);
  std::vector<Tensor> operands;
  operands.reserve(tensors.size());
  for (const nb::handle tensor : tensors) operands.push_back(operand_of(tensor, device));
  std::optional<Tensor> seed_view;
  if (!seed.is_none()) seed_view = operand_of(seed, device);
  const CallContext context(device, precision);
  const nb::gil_scoped_release unlocked;
  run(context.get(), bound, operands, seed_view);
}

void launch_triton(const TritonModule& self, int x, int y, int z, const nb::bytes& words, bool is_cooperative,
                   const Device* device) {
  const triton::Launch grid{{x, y, z}, static_cast<const std::uint64_t*>(words.data()), is_cooperative};
  const CallContext context(device);
  const nb::gil_scoped_release unlocked;
  self.run(context.get(), grid);
}

}  // namespace

void define_jit(nb::module_& module) {
  using tile::Role;
  using tile::Schedule;
  nb::enum_<Role>(module, "Role")
      .value("input", Role::in)
      .value("out", Role::out)
      .value("in_out", Role::in_out)
      .value("position", Role::position)
      .value("per_column", Role::per_column)
      .value("per_row", Role::per_row)
      .value("per_row_out", Role::per_row_out)
      .value("column_sum", Role::column_sum)
      .value("table", Role::table)
      .value("scratch", Role::scratch);
  nb::enum_<Schedule>(module, "Schedule")
      .value("map", Schedule::map)
      .value("rows", Schedule::rows)
      .value("gemm", Schedule::gemm)
      .value("attention", Schedule::attention)
      .value("grid", Schedule::grid);
  const nb::exception<tile::TilesTooLarge> too_large(module, "TilesTooLarge", PyExc_RuntimeError);
  const nb::class_<BoundKernel> bound_kernel(module, "BoundKernel");
  nb::class_<KernelModule>(module, "KernelModule")
      .def(nb::init<const std::string&, std::string, std::size_t>())
      .def_prop_ro("schedule", [](const KernelModule& self) { return self.kernel().schedule; })
      .def_prop_ro("roles", [](const KernelModule& self) { return vector_of(self.kernel().roles); })
      .def_prop_ro("are_indices", [](const KernelModule& self) { return vector_of(self.kernel().are_indices); })
      .def_prop_ro("draws", [](const KernelModule& self) { return self.kernel().draws; })
      .def_prop_ro("known", &KernelModule::known)
      .def("bind", &KernelModule::bind, nb::keep_alive<0, 1>())
      .def("run", launch_kernel, nb::arg("tensors"), nb::arg("values"), nb::arg("seed").none(),
           nb::arg("device").none() = nb::none(), nb::arg("precision") = "highest");
  nb::class_<TritonModule>(module, "TritonModule")
      .def(nb::init<const std::string&, const std::string&>())
      .def("run", launch_triton, nb::arg("x"), nb::arg("y"), nb::arg("z"), nb::arg("words"), nb::arg("is_cooperative"),
           nb::arg("device").none());
}

}  // namespace imbrex::binding
