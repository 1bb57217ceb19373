// Joins the parts of imbrex._native, the extension through which Python calls the library.
#include "module.h"

NB_MODULE(_native, module) {           // NOLINT(performance-unnecessary-value-param)
  nanobind::set_leak_warnings(false);  // Kernels and tensor types are kept to the end of the process on purpose.
  nanobind::register_exception_translator([](const std::exception_ptr& error, void* /*payload*/) {
    try {
      std::rethrow_exception(error);
    } catch (const std::bad_alloc&) {
      if (PyErr_Occurred() == nullptr) throw;  // Otherwise PyTorch has refused a workspace, and its error says more.
    }
  });
  imbrex::binding::define_runtime(module);
  imbrex::binding::define_jit(module);
  imbrex::binding::define_operators(module);
  imbrex::binding::define_plan(module);
  imbrex::binding::define_sameness(module);
  imbrex::binding::define_weight_periods(module);
}
