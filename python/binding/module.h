// Declares the parts of imbrex._native. Each is defined in the file of its name.
#pragma once

#include <nanobind/nanobind.h>

namespace imbrex::binding {

void define_runtime(nanobind::module_& module);
void define_jit(nanobind::module_& module);
void define_operators(nanobind::module_& module);
void define_plan(nanobind::module_& module);
void define_sameness(nanobind::module_& module);
void define_weight_periods(nanobind::module_& module);

}  // namespace imbrex::binding
